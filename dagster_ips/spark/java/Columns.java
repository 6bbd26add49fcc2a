// Work on all the columns of a plan at once. Through py4j it would take several calls for each column.
// Spark's Janino compiles this file at run time. Janino has no lambdas and no generics.

import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.util.*;
import org.apache.spark.api.python.PythonUtils;
import org.apache.spark.sql.catalyst.expressions.*;
import org.apache.spark.sql.catalyst.plans.QueryPlan;
import org.apache.spark.sql.catalyst.plans.logical.Aggregate;
import org.apache.spark.sql.catalyst.plans.logical.LogicalPlan;
import org.apache.spark.sql.catalyst.plans.logical.Project;
import org.apache.spark.sql.catalyst.trees.TreeNode;
import scala.collection.immutable.Nil$;

public class Columns {
  private final ObjectMapper json = new ObjectMapper();

  /** The ids of the attributes, separated by spaces. */
  public String ids(scala.collection.Iterable attributes) {
    StringBuilder text = new StringBuilder();
    for (Object each : list(attributes)) text.append(((NamedExpression) each).exprId().id()).append(' ');
    return text.toString();
  }

  /** The ids of the attributes that an expression or a plan node uses. */
  public String references(Object tree) {
    return ids(tree instanceof Expression ? ((Expression) tree).references() : ((QueryPlan) tree).references());
  }

  /** The position and the id of each alias among the expressions. */
  public String aliases(scala.collection.Iterable expressions) {
    StringBuilder text = new StringBuilder();
    List all = list(expressions);
    for (int i = 0; i < all.size(); i++) {
      if (all.get(i) instanceof Alias) text.append(i + " " + ((Alias) all.get(i)).exprId().id() + " ");
    }
    return text.toString();
  }

  /** The plan's attributes with these ids, as new columns named c0, c1 and so on. */
  public LogicalPlan numbered(LogicalPlan plan, String ids) {
    Map byId = new HashMap();
    for (Object each : list(plan.output())) byId.put("" + ((Attribute) each).exprId().id(), each);
    List named = new ArrayList();
    for (StringTokenizer wanted = new StringTokenizer(ids); wanted.hasMoreTokens(); ) {
      Object attribute = Objects.requireNonNull(byId.get(wanted.nextToken()), "The plan lacks a column.");
      named.add(alias(attribute, "c" + named.size(), NamedExpression$.MODULE$.newExprId()));
    }
    return new Project(PythonUtils.toSeq(named), plan);
  }

  /** The plan's columns under other ids and names, which `labels` gives as a JSON array of pairs. */
  public LogicalPlan labelled(LogicalPlan plan, String labels) throws Exception {
    JsonNode pairs = (JsonNode) json.readTree(labels);
    List named = new ArrayList();
    for (Object attribute : list(plan.output())) {
      JsonNode pair = (JsonNode) pairs.get(named.size());
      named.add(alias(attribute, ((JsonNode) pair.get(1)).asText(), ExprId$.MODULE$.apply(((JsonNode) pair.get(0)).asLong())));
    }
    return new Project(PythonUtils.toSeq(named), plan);
  }

  /** The node with one more column of its child in its output. An aggregate also groups by that column. */
  public LogicalPlan passingOn(LogicalPlan node, Attribute column) {
    int lists = node instanceof Aggregate ? 2 : node instanceof Project ? 1 : 0;
    if (lists == 0) return node;
    // By a copy, as the constructor's arguments differ between Spark's versions.
    Object[] arguments = new Object[((scala.Product) node).productArity()];
    for (int i = 0; i < arguments.length; i++) arguments[i] = ((scala.Product) node).productElement(i);
    for (int i = 0; i < lists; i++) {
      List expressions = list((scala.collection.Iterable) arguments[i]);
      expressions.add(column);
      arguments[i] = PythonUtils.toSeq(expressions);
    }
    return (LogicalPlan) ((TreeNode) node).makeCopy(arguments);
  }

  private static Alias alias(Object attribute, String name, ExprId id) {
    return new Alias((Expression) attribute, name, id, Nil$.MODULE$, scala.None$.MODULE$, Nil$.MODULE$);
  }

  private static List list(scala.collection.Iterable elements) {
    List all = new ArrayList();
    for (scala.collection.Iterator each = elements.iterator(); each.hasNext(); ) all.add(each.next());
    return all;
  }
}
