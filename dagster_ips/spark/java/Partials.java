// Build the expressions by which query/plan/partials.py splits an aggregate. Each measure is a count, a sum, a
// minimum, a maximum or an average. Through py4j it would take up to 200 calls for each.
// Spark's Janino compiles this file at run time. Janino has no lambdas and no generics.

import java.util.*;
import org.apache.spark.api.python.PythonUtils;
import org.apache.spark.sql.catalyst.expressions.*;
import org.apache.spark.sql.catalyst.expressions.aggregate.*;
import org.apache.spark.sql.catalyst.optimizer.DecimalAggregates$;
import org.apache.spark.sql.catalyst.plans.logical.*;
import org.apache.spark.sql.catalyst.trees.TreeNode;
import org.apache.spark.sql.internal.SQLConf;
import org.apache.spark.sql.types.*;
import scala.Option;
import scala.collection.immutable.Nil$;

public class Partials {
  /** An alias for each distinct partial result. The first counts the rows. */
  public Object partials(Aggregate node) {
    List named = new ArrayList();
    for (Object each : new Split(node).partials) {
      String name = ((AggregateExpression) each).aggregateFunction().prettyName();
      named.add(alias((Expression) each, name, NamedExpression$.MODULE$.newExprId()));
    }
    return PythonUtils.toSeq(named);
  }

  /** The aggregate's output, as a projection of `stored`, whose last columns are the `partials`. */
  public LogicalPlan finished(Aggregate node, LogicalPlan stored, boolean rewritesDecimals) {
    Split split = new Split(node);
    List columns = list(stored.output()), named = new ArrayList();
    columns = columns.subList(columns.size() - split.partials.size(), columns.size());
    for (Object each : list(node.aggregateExpressions())) {
      if (!(each instanceof Alias)) {
        named.add(each);
        continue;
      }
      Alias measure = (Alias) each;
      int[] positions = (int[]) split.positions.get(measure.exprId());
      AggregateExpression function = (AggregateExpression) measure.child();
      Expression value = (Expression) columns.get(positions[0]);
      if (function.aggregateFunction() instanceof Count) value = orZero(value);
      if (function.aggregateFunction() instanceof Average) {
        value = average(function, value, orZero((Expression) columns.get(positions[1])), rewritesDecimals);
      }
      named.add(alias(value, measure.name(), measure.exprId()));
    }
    return new Project(PythonUtils.toSeq(named), stored);
  }

  /** With no row in the state table, a count is 0. */
  private static Expression orZero(Expression count) {
    if (!count.nullable()) return count;
    return new Coalesce(PythonUtils.toSeq(Arrays.asList(new Object[] {count, cast(literal(0), count.dataType())})));
  }

  /**
   * Spark's own last step of an average, so that the type and the rounding are Spark's too.
   * For a short decimal, an optimizer rule averages the unscaled values as doubles, which rounds differently.
   */
  private static Expression average(AggregateExpression given, Expression total, Expression count, boolean rewritesDecimals) {
    Expression whole = given;
    if (rewritesDecimals) {
      Alias named = alias(given, "value", NamedExpression$.MODULE$.newExprId());
      LogicalPlan plan = new Project(PythonUtils.toSeq(Collections.singletonList(named)), new OneRowRelation());
      whole = ((Alias) list(DecimalAggregates$.MODULE$.apply(plan).expressions()).get(0)).child();
    }
    Expression inner = whole;
    while (!(inner instanceof AggregateExpression)) inner = firstChild(inner);
    if (inner != whole) {
      long unit = (long) Math.pow(10, ((DecimalType) total.dataType()).scale());
      total = new Multiply(total, cast(literal(unit), new DecimalType(12, 0)));
    }
    Average function = (Average) ((AggregateExpression) inner).aggregateFunction();
    List buffers = list(function.aggBufferAttributes());
    Expression sumBuffer = (Expression) buffers.get(0), countBuffer = (Expression) buffers.get(1);
    Expression value = replaced(function.evaluateExpression(), sumBuffer, cast(total, sumBuffer.dataType()));
    return replaced(whole, inner, replaced(value, countBuffer, cast(count, countBuffer.dataType())));
  }

  private static Expression replaced(Expression tree, Expression old, Expression replacement) {
    return (Expression) ((TreeNode) tree).transformUp(PythonUtils.toScalaMap(Collections.singletonMap(old, replacement)));
  }

  static Expression cast(Expression value, DataType type) {
    return new Cast(value, type, Option.apply(SQLConf.get().sessionLocalTimeZone()));
  }

  /** An int where the number fits one, as in SQL. */
  static Expression literal(long number) {
    return Literal$.MODULE$.apply(number == (int) number ? (Object) Integer.valueOf((int) number) : (Object) Long.valueOf(number));
  }

  static Expression firstChild(Object expression) {
    return (Expression) list(((TreeNode) expression).children()).get(0);
  }

  private static Alias alias(Expression value, String name, ExprId id) {
    return new Alias(value, name, id, Nil$.MODULE$, scala.None$.MODULE$, Nil$.MODULE$);
  }

  static List list(scala.collection.Iterable elements) {
    List all = new ArrayList();
    for (scala.collection.Iterator each = elements.iterator(); each.hasNext(); ) all.add(each.next());
    return all;
  }
}

/** The partial results that an aggregate needs. Their order is that of a state table's columns, so it must not change. */
class Split {
  final List partials = new ArrayList();
  /** By each measure's id, where its partial results are: a sum and a count, or else the measure itself. */
  final Map positions = new HashMap();
  private final Map byMeaning = new HashMap();

  Split(Aggregate node) {
    add(Count$.MODULE$.apply(Partials.literal(1)), scala.None$.MODULE$);
    for (Object each : Partials.list(node.aggregateExpressions())) {
      if (each instanceof Alias) positions.put(((Alias) each).exprId(), partsOf((AggregateExpression) ((Alias) each).child()));
    }
  }

  private int[] partsOf(AggregateExpression measure) {
    AggregateFunction function = measure.aggregateFunction();
    if (!(function instanceof Sum || function instanceof Average)) return new int[] {add(function, measure.filter())};
    Expression argument = Partials.firstChild(function);
    if (function instanceof Average && argument.dataType() instanceof IntegralType) {
      // Spark sums integers as doubles for an average. As decimals they can be subtracted again exactly.
      argument = Partials.cast(argument, new DecimalType(20, 0));
    }
    return new int[] {add(new Sum(argument), measure.filter()), add(Count$.MODULE$.apply(argument), measure.filter())};
  }

  private int add(AggregateFunction function, Option filter) {
    AggregateExpression wanted = function.toAggregateExpression(false, filter);
    Object meaning = wanted.deterministic() ? (Object) wanted.canonicalized() : new Object();
    if (!byMeaning.containsKey(meaning)) {
      byMeaning.put(meaning, Integer.valueOf(partials.size()));
      partials.add(wanted);
    }
    return ((Integer) byMeaning.get(meaning)).intValue();
  }
}
