// Find the expressions that depend on the clock alone, and evaluate them at other instants.
// Spark's Janino compiles this file at run time. Janino has no lambdas and no generics.

import java.util.*;
import org.apache.spark.sql.catalyst.CatalystTypeConverters;
import org.apache.spark.sql.catalyst.expressions.*;
import org.apache.spark.sql.catalyst.plans.logical.LogicalPlan;
import org.apache.spark.sql.catalyst.trees.TreeNode;

public class Clocks {
  private static final long SECOND = 1000000L, MINUTE = 60 * SECOND, HOUR = 60 * MINUTE, DAY = 24 * HOUR;
  // A value is probed each second for two minutes, each minute for two days, and each hour for 400 days.
  private static final long[] STEPS = {SECOND, MINUTE, HOUR}, HORIZONS = {2 * MINUTE, 2 * DAY, 400 * DAY};

  /** Through py4j, a small number would arrive as an Integer. */
  public Literal timestamp(long micros, org.apache.spark.sql.types.DataType type) {
    return new Literal(Long.valueOf(micros), type);
  }

  /** The largest constant expressions that hold `instant`, in these plans or expressions. */
  public Object[] values(scala.collection.Iterable trees, Expression instant) {
    Set found = new LinkedHashSet();
    collect(trees, instant, found, new IdentityHashMap());
    return found.toArray();
  }

  public boolean differs(Expression value, Expression instant, long first, long second) {
    Probe probe = new Probe(value, instant);
    return !Objects.deepEquals(probe.at(first), probe.at(second));
  }

  /** A date, a timestamp, an integer or a string in Iceberg's units, or else null. */
  public Object value(Expression value, Expression instant, long at) {
    Object result = new Probe(value, instant).raw(at);
    if (result instanceof org.apache.spark.unsafe.types.UTF8String) return result.toString();
    return result instanceof Integer || result instanceof Long ? result : null;
  }

  public boolean isContinuous(Expression value, Expression instant, long at) {
    return differs(value, instant, at, at + SECOND) && differs(value, instant, at + SECOND, at + 2 * SECOND);
  }

  /** The first instant after `from` with another value, or the last one that was probed. */
  public long nextChange(Expression value, Expression instant, long from) {
    Probe probe = new Probe(value, instant);
    Object current = probe.at(from);
    long same = from;
    for (int i = 0; i < STEPS.length; i++) {
      while (same < from + HORIZONS[i]) {
        long other = same + STEPS[i];
        if (Objects.deepEquals(current, probe.at(other))) {
          same = other;
          continue;
        }
        while (other - same > 1) {
          long middle = same + (other - same) / 2;
          if (Objects.deepEquals(current, probe.at(middle))) same = middle;
          else other = middle;
        }
        return other;
      }
    }
    return same;
  }

  /** Whether any of the trees holds the instant. */
  private boolean collect(scala.collection.Iterable trees, Expression instant, Set found, Map seen) {
    boolean holds = false;
    for (scala.collection.Iterator each = trees.iterator(); each.hasNext(); ) {
      holds |= collectFrom(each.next(), instant, found, seen);
    }
    return holds;
  }

  private boolean collectFrom(Object tree, Expression instant, Set found, Map seen) {
    if (seen.containsKey(tree)) return ((Boolean) seen.get(tree)).booleanValue();
    boolean isConstant = tree instanceof Expression && ((Expression) tree).foldable();
    boolean holds = instant.equals(tree);
    if (isConstant) {
      holds |= collect(((TreeNode) tree).children(), instant, new HashSet(), new IdentityHashMap());
      if (holds) found.add(tree);
    } else {
      if (tree instanceof LogicalPlan) holds |= collect(((LogicalPlan) tree).expressions(), instant, found, seen);
      if (tree instanceof PlanExpression) holds |= collectFrom(((PlanExpression) tree).plan(), instant, found, seen);
      holds |= collect(((TreeNode) tree).children(), instant, found, seen);
    }
    seen.put(tree, Boolean.valueOf(holds));
    return holds;
  }
}

/** A value as a function of the instant. */
class Probe extends scala.runtime.AbstractFunction1 {
  private final Expression instant, function;

  Probe(Expression value, Expression instant) {
    this.instant = instant;
    this.function = (Expression) apply(value);
  }

  public Object apply(Object tree) {
    if (instant.equals(tree)) return new BoundReference(0, instant.dataType(), false);
    return ((TreeNode) tree).mapChildren(this);
  }

  /** An error counts as one more value, as the query may evaluate the expression only for some rows. */
  Object raw(long micros) {
    try {
      return function.eval(new GenericInternalRow(new Object[] {Long.valueOf(micros)}));
    } catch (Exception error) {
      return error.getClass();
    }
  }

  /** Spark's internal arrays and maps do not all compare by their contents. */
  Object at(long micros) {
    Object value = raw(micros);
    boolean isPlain = value instanceof Number || value instanceof Class;
    return isPlain ? value : CatalystTypeConverters.convertToScala(value, function.dataType());
  }
}
