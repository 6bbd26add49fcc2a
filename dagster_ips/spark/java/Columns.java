// Work on all the columns of a plan at once. Through py4j it would take several calls for each column.
// Spark's Janino compiles this file at run time. Janino has no lambdas and no generics.

import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.util.*;
import org.apache.spark.api.python.PythonUtils;
import org.apache.spark.sql.catalyst.expressions.*;
import org.apache.spark.sql.catalyst.expressions.aggregate.AggregateExpression;
import org.apache.spark.sql.catalyst.planning.PhysicalAggregation$;
import org.apache.spark.sql.catalyst.plans.QueryPlan;
import org.apache.spark.sql.catalyst.plans.logical.Aggregate;
import org.apache.spark.sql.catalyst.plans.logical.LogicalPlan;
import org.apache.spark.sql.catalyst.plans.logical.Project;
import org.apache.spark.sql.catalyst.trees.TreeNode;
import org.apache.spark.sql.catalyst.trees.TreePattern$;
import org.apache.spark.sql.types.*;
import scala.collection.immutable.Nil$;

public class Columns {
  /** Enough levels for an alias of an aggregate function, and its arguments. */
  private static final int DESCRIBED_LEVELS = 4;

  private final ObjectMapper json = new ObjectMapper();

  /** The ids of the attributes, separated by spaces. */
  public String ids(scala.collection.Iterable attributes) {
    StringBuilder text = new StringBuilder();
    for (Object each : list(attributes)) text.append(((NamedExpression) each).exprId().id()).append(' ');
    return text.toString();
  }

  /** The ids of the attributes that a plan node uses. */
  public String references(QueryPlan node) {
    return ids(node.references());
  }

  /** A JSON array with the facts of an expression, or of each in a sequence. jvm/catalyst.py names the facts. */
  public String describe(Object expressions) throws Exception {
    List all = expressions instanceof Expression ? Collections.singletonList(expressions) : list((scala.collection.Iterable) expressions);
    return json.writeValueAsString(facts(all, DESCRIBED_LEVELS, new HashMap()));
  }

  /** The JSON of a struct with one field of the expression's type. The type's own JSON would lack a collation. */
  public String schemaOf(Expression expression) {
    return new StructType().add("value", expression.dataType()).json();
  }

  /** The plan's attributes with these ids. */
  public LogicalPlan selected(LogicalPlan plan, String ids) {
    return new Project(PythonUtils.toSeq(byIds(plan, ids, Nil$.MODULE$)), plan);
  }

  /** Like `selected`, as new columns named c0, c1 and so on. Each id of "-" stands for the next of `computed`. */
  public LogicalPlan numbered(LogicalPlan plan, String ids, scala.collection.Iterable computed) {
    List named = new ArrayList();
    for (Object value : byIds(plan, ids, computed)) {
      named.add(alias(value, "c" + named.size(), NamedExpression$.MODULE$.newExprId(), null));
    }
    return new Project(PythonUtils.toSeq(named), plan);
  }

  /**
   * The plan's columns under other labels. `labels` is a JSON array with an array for each column: its id, its name,
   * the JSON of any metadata, and whether the next of `computed` takes the place of its value.
   */
  public LogicalPlan labelled(LogicalPlan plan, String labels, scala.collection.Iterable computed) throws Exception {
    List all = (List) json.readValue(labels, List.class), named = new ArrayList();
    scala.collection.Iterator values = computed.iterator();
    for (Object attribute : list(plan.output())) {
      List label = (List) all.get(named.size());
      Object value = Boolean.TRUE.equals(label.get(3)) ? values.next() : attribute;
      ExprId id = ExprId$.MODULE$.apply(((Number) label.get(0)).longValue());
      named.add(alias(value, (String) label.get(1), id, label.get(2) == null ? null : Metadata.fromJson((String) label.get(2))));
    }
    return new Project(PythonUtils.toSeq(named), plan);
  }

  /**
   * An aggregate as a chain of nodes, from the lowest: a projection that computes keys, if any is not a column;
   * an aggregate that gives only its keys and its functions; and a projection for the rest.
   */
  public Object splitAggregate(Aggregate node) {
    scala.Product parts = (scala.Product) PhysicalAggregation$.MODULE$.unapply(node).get();
    List steps = new ArrayList(), keys = new ArrayList(), computed = new ArrayList();
    for (Object group : list((scala.collection.Iterable) parts.productElement(0))) {
      keys.add(((NamedExpression) group).toAttribute());
      if (group instanceof Alias) computed.add(group);
    }
    LogicalPlan plan = node.child();
    if (!computed.isEmpty()) {
      computed.addAll(0, list(plan.output()));
      steps.add(plan = new Project(PythonUtils.toSeq(computed), plan));
    }
    List named = new ArrayList(keys);
    for (Object each : list((scala.collection.Iterable) parts.productElement(1))) {
      AggregateExpression function = (AggregateExpression) each;
      named.add(alias(function, function.aggregateFunction().prettyName(), function.resultId(), null));
    }
    Object[] arguments = arguments(node);
    arguments[0] = PythonUtils.toSeq(keys);
    arguments[1] = PythonUtils.toSeq(named);
    arguments[2] = plan;
    steps.add(plan = (LogicalPlan) ((TreeNode) node).makeCopy(arguments));
    steps.add(new Project(PythonUtils.toSeq(list((scala.collection.Iterable) parts.productElement(2))), plan));
    return PythonUtils.toSeq(steps);
  }

  /** The node with one more column of its child in its output. An aggregate also groups by that column. */
  public LogicalPlan passingOn(LogicalPlan node, Attribute column) {
    int lists = node instanceof Aggregate ? 2 : node instanceof Project ? 1 : 0;
    if (lists == 0) return node;
    Object[] arguments = arguments(node);
    for (int i = 0; i < lists; i++) {
      List expressions = list((scala.collection.Iterable) arguments[i]);
      expressions.add(column);
      arguments[i] = PythonUtils.toSeq(expressions);
    }
    return (LogicalPlan) ((TreeNode) node).makeCopy(arguments);
  }

  private List facts(List expressions, int levels, Map schemas) {
    List all = new ArrayList();
    for (Object each : expressions) {
      Expression expression = (Expression) each;
      TreeNode tree = (TreeNode) each;
      DataType type = typeOf(expression);
      if (type instanceof AtomicType && !schemas.containsKey(type)) schemas.put(type, schemaOrNull(expression));
      List facts = new ArrayList(), children = list(tree.children());
      facts.add(tree.nodeName());
      facts.add(expression.prettyName());
      facts.add(each instanceof Alias || each instanceof AttributeReference ? Long.valueOf(((NamedExpression) each).exprId().id()) : null);
      facts.add(ids(expression.references()));
      facts.add(type == null ? "" : type.typeName());
      facts.add(type instanceof AtomicType ? schemas.get(type) : null);
      facts.add(Boolean.valueOf(!expression.deterministic() || tree.containsPattern(TreePattern$.MODULE$.CURRENT_LIKE())));
      facts.add(Boolean.valueOf(each instanceof AggregateExpression && ((AggregateExpression) each).isDistinct()));
      facts.add(levels > 1 || children.isEmpty() ? facts(children, levels - 1, schemas) : null);
      all.add(facts);
    }
    return all;
  }

  /** Null for a type that has no JSON, such as that of a concatenation of strings with different collations. */
  private String schemaOrNull(Expression expression) {
    try {
      return schemaOf(expression);
    } catch (Exception hasNoJson) {
      return null;
    }
  }

  /** Null for an expression that has no value, such as a window's frame. */
  private static DataType typeOf(Expression expression) {
    try {
      return expression.dataType();
    } catch (Exception hasNoType) {
      return null;
    }
  }

  private static List byIds(LogicalPlan plan, String ids, scala.collection.Iterable computed) {
    Map attributes = new HashMap();
    for (Object each : list(plan.output())) attributes.put("" + ((Attribute) each).exprId().id(), each);
    List found = new ArrayList();
    scala.collection.Iterator values = computed.iterator();
    for (StringTokenizer wanted = new StringTokenizer(ids); wanted.hasMoreTokens(); ) {
      String id = wanted.nextToken();
      found.add(id.equals("-") ? values.next() : Objects.requireNonNull(attributes.get(id), "The plan lacks a column."));
    }
    return found;
  }

  /** For `makeCopy`, as a constructor's arguments differ between Spark's versions. */
  private static Object[] arguments(Object node) {
    Object[] arguments = new Object[((scala.Product) node).productArity()];
    for (int i = 0; i < arguments.length; i++) arguments[i] = ((scala.Product) node).productElement(i);
    return arguments;
  }

  private static Alias alias(Object value, String name, ExprId id, Metadata metadata) {
    return new Alias((Expression) value, name, id, Nil$.MODULE$, scala.Option.apply(metadata), Nil$.MODULE$);
  }

  private static List list(scala.collection.Iterable elements) {
    List all = new ArrayList();
    for (scala.collection.Iterator each = elements.iterator(); each.hasNext(); ) all.add(each.next());
    return all;
  }
}
