// Keep a few rows in the driver, as a local relation. spark/local_rows.py gives the reasons.
// Spark's Janino compiles this file at run time. Janino has no lambdas and no generics.

import java.util.*;
import org.apache.spark.SparkEnv;
import org.apache.spark.api.python.PythonUtils;
import org.apache.spark.sql.catalyst.InternalRow;
import org.apache.spark.sql.catalyst.optimizer.ConvertToLocalRelation$;
import org.apache.spark.sql.catalyst.plans.logical.*;
import org.apache.spark.sql.catalyst.trees.TreeNode;
import org.apache.spark.sql.execution.LogicalRDD;
import org.apache.spark.sql.execution.QueryExecution;
import org.apache.spark.storage.*;

public class LocalRows extends scala.runtime.AbstractFunction1 {
  /** The bytes of a checkpoint that is wholly in memory, or else -1. No job runs. */
  public long size(QueryExecution checkpoint, int maxBlocks) {
    LogicalRDD plan = (LogicalRDD) checkpoint.logical();
    BlockManager blocks = SparkEnv.get().blockManager();
    int id = plan.rdd().id(), count = plan.rdd().getNumPartitions();
    if (count > maxBlocks) return -1;
    long bytes = 0;
    for (int i = 0; i < count; i++) {
      scala.Option found = blocks.master().getLocationsAndStatus(new RDDBlockId(id, i), blocks.blockManagerId().host());
      if (found.isEmpty()) return -1;
      BlockStatus status = (BlockStatus) ((scala.Product) found.get()).productElement(1);
      if (status.diskSize() > 0) return -1; // On disk a block is compressed.
      bytes += status.memSize();
    }
    return bytes;
  }

  /** A checkpoint's rows as a local relation, or null if they are too many. No job runs. */
  public LogicalPlan fetch(QueryExecution checkpoint, int maxRows) {
    LogicalRDD plan = (LogicalRDD) checkpoint.logical();
    List rows = new ArrayList();
    for (int i = 0; i < plan.rdd().getNumPartitions(); i++) {
      scala.Option block = SparkEnv.get().blockManager().get(new RDDBlockId(plan.rdd().id(), i), plan.rdd().elementClassTag());
      if (block.isEmpty()) return null;
      drain(((BlockResult) block.get()).data(), rows); // The block's lock is released at its last row.
    }
    return rows.size() > maxRows ? null : relation(plan, rows);
  }

  /** The checkpoint with this size in its statistics. Spark gives it the estimate of the plan that it came from. */
  public Object withSize(QueryExecution checkpoint, Object session, long bytes) throws Exception {
    LogicalRDD plan = (LogicalRDD) checkpoint.logical();
    Statistics old = plan.computeStats();
    // By reflection, as the constructor's first arguments differ between Spark's versions.
    List arguments = drain(plan.productIterator(), new ArrayList());
    arguments.add(session);
    arguments.add(scala.Option.apply(old.copy(scala.math.BigInt.apply(bytes), scala.None$.MODULE$, old.attributeStats(), false)));
    arguments.add(scala.None$.MODULE$);
    return LogicalRDD.class.getConstructors()[0].newInstance(arguments.toArray());
  }

  /** Whether every row of the query comes from a local relation. */
  public boolean readsNoTable(QueryExecution query) {
    return hasOnlySmallLeaves(query.analyzed(), false, false);
  }

  /** Whether every row of the query comes from a local relation, or from a checkpoint in one partition. */
  public boolean isSmall(QueryExecution query) {
    return hasOnlySmallLeaves(query.analyzed(), true, false);
  }

  /** The query's rows, if they are only projected, filtered and united from local relations, or else null. */
  public LogicalPlan evaluate(QueryExecution query, int maxRows) {
    if (!hasOnlySmallLeaves(query.analyzed(), false, true)) return null;
    Object plan = apply(query.optimizedPlan());
    if (!(plan instanceof LocalRelation) || ((LocalRelation) plan).data().length() > maxRows) return null;
    return (LogicalPlan) plan;
  }

  /** The sum of each column of a local relation of longs, separated by spaces. */
  public String sums(LocalRelation relation) {
    long[] totals = new long[relation.output().length()];
    for (Object row : drain(relation.data().iterator(), new ArrayList())) {
      for (int i = 0; i < totals.length; i++) {
        if (!((InternalRow) row).isNullAt(i)) totals[i] += ((InternalRow) row).getLong(i);
      }
    }
    StringBuilder text = new StringBuilder();
    for (long total : totals) text.append(total).append(' ');
    return text.toString();
  }

  /** Folds the plan into a local relation. Spark's optimizer does that for all but a union. */
  public Object apply(Object node) {
    LogicalPlan plan = (LogicalPlan) ((TreeNode) node).mapChildren(this);
    if (!(plan instanceof Union)) return ConvertToLocalRelation$.MODULE$.apply(plan);
    List rows = new ArrayList();
    for (Object child : drain(((TreeNode) plan).children().iterator(), new ArrayList())) {
      if (!(child instanceof LocalRelation)) return plan;
      drain(((LocalRelation) child).data().iterator(), rows);
    }
    return relation(plan, rows);
  }

  private static boolean hasOnlySmallLeaves(Object plan, boolean allowsCheckpoints, boolean mustMapRows) {
    if (plan instanceof LeafNode) return plan instanceof LocalRelation;
    if (mustMapRows && !(plan instanceof Project || plan instanceof Filter || plan instanceof Union)) return false;
    if (allowsCheckpoints && plan instanceof Repartition && ((Repartition) plan).child() instanceof LogicalRDD) {
      return ((Repartition) plan).numPartitions() == 1;
    }
    for (Object child : drain(((TreeNode) plan).children().iterator(), new ArrayList())) {
      if (!hasOnlySmallLeaves(child, allowsCheckpoints, mustMapRows)) return false;
    }
    return true;
  }

  /** By a copy, as the constructor's arguments differ between Spark's versions. */
  private static LogicalPlan relation(LogicalPlan like, List rows) {
    LocalRelation empty = LocalRelation$.MODULE$.fromExternalRows(like.output(), PythonUtils.toSeq(new ArrayList()));
    Object[] arguments = drain(empty.productIterator(), new ArrayList()).toArray();
    arguments[1] = PythonUtils.toSeq(rows).toVector();
    return (LogicalPlan) ((TreeNode) empty).makeCopy(arguments);
  }

  private static List drain(scala.collection.Iterator elements, List all) {
    while (elements.hasNext()) all.add(elements.next());
    return all;
  }
}
