// Work on whole Catalyst trees. Through py4j it would take several calls for each node.
// Spark's Janino compiles this file at run time. Janino has no lambdas and no generics.

import java.lang.reflect.Array;
import java.nio.charset.StandardCharsets;
import java.security.MessageDigest;
import java.util.*;
import java.util.Base64;
import org.apache.spark.QueryContext;
import org.apache.spark.sql.catalyst.expressions.*;
import org.apache.spark.sql.catalyst.plans.logical.LogicalPlan;
import org.apache.spark.sql.catalyst.rules.Rule;
import org.apache.spark.sql.catalyst.rules.RuleExecutor;
import org.apache.spark.sql.catalyst.trees.TreeNode;
import org.apache.spark.sql.catalyst.util.ArrayData;
import org.apache.spark.sql.catalyst.util.MapData;
import org.apache.spark.sql.types.*;
import org.apache.spark.unsafe.types.UTF8String;

public class Trees {
  /** Runs the optimizer's batches as Spark does, without the rules whose class names are in `skipped`. */
  public LogicalPlan optimize(LogicalPlan plan, RuleExecutor optimizer, String skipped) {
    List names = Arrays.asList(skipped.split(" "));
    for (Object each : list(optimizer.batches())) {
      RuleExecutor.Batch batch = (RuleExecutor.Batch) each;
      for (int pass = 0; pass < batch.strategy().maxIterations(); pass++) {
        LogicalPlan before = plan;
        for (Object rule : list(batch.rules())) {
          String name = ((Rule) rule).ruleName();
          if (names.contains(name.substring(name.lastIndexOf('.') + 1))) continue;
          plan = (LogicalPlan) ((Rule) rule).apply((TreeNode) plan);
        }
        if (((TreeNode) plan).fastEquals(before)) break;
      }
    }
    return plan;
  }

  /** The nodes of a class in a plan, an expression or a sequence of them, in preorder. Null if there is none. */
  public Object[] find(Object trees, String className) throws Exception {
    Class wanted = Class.forName(className, false, Expression.class.getClassLoader());
    List found = new ArrayList();
    Map seen = new IdentityHashMap();
    for (Object tree : oneOrMany(trees)) collectFrom(tree, wanted, found, seen);
    return found.isEmpty() ? null : found.toArray();
  }

  /** Whether a plan, an expression or a sequence of them is deterministic. */
  public boolean isDeterministic(Object trees) {
    for (Object tree : oneOrMany(trees)) {
      if (!(tree instanceof Expression ? ((Expression) tree).deterministic() : ((LogicalPlan) tree).deterministic())) return false;
    }
    return true;
  }

  /** The number of nodes in an expression, or `limit` if it has more. */
  public int size(TreeNode tree, int limit) {
    int size = 1;
    for (Object child : list(tree.children())) {
      if (size >= limit) break;
      size += size((TreeNode) child, limit - size);
    }
    return size;
  }

  /** One line for each expression: its position among the inputs if it is one of them, else its digest. */
  public String digests(scala.collection.Iterable expressions, scala.collection.Iterable inputs) throws Exception {
    Digester digester = new Digester(list(inputs));
    StringBuilder lines = new StringBuilder();
    for (Object expression : list(expressions)) lines.append(digester.text(expression)).append('\n');
    return lines.toString();
  }

  private void collect(scala.collection.Iterable trees, Class wanted, List found, Map seen) {
    for (Object tree : list(trees)) collectFrom(tree, wanted, found, seen);
  }

  private void collectFrom(Object tree, Class wanted, List found, Map seen) {
    if (seen.put(tree, tree) != null) return;
    boolean isWanted = wanted.isInstance(tree);
    if (isWanted) found.add(tree);
    if (tree instanceof LogicalPlan) collect(((LogicalPlan) tree).expressions(), wanted, found, seen);
    // A search for subqueries stops at the outermost ones. Any other search looks inside them.
    if (tree instanceof PlanExpression && !isWanted) collectFrom(((PlanExpression) tree).plan(), wanted, found, seen);
    collect(((TreeNode) tree).children(), wanted, found, seen);
  }

  private static List oneOrMany(Object trees) {
    return trees instanceof TreeNode ? Collections.singletonList(trees) : list((scala.collection.Iterable) trees);
  }

  static List list(scala.collection.Iterable elements) {
    return drain(elements.iterator());
  }

  static List drain(scala.collection.Iterator elements) {
    List all = new ArrayList();
    while (elements.hasNext()) all.add(elements.next());
    return all;
  }
}

/**
 * Digests every argument of an expression that can decide its value. Ids, aliases and nullability cannot.
 * An expression's SQL would not do, as it leaves out such arguments as IGNORE NULLS.
 */
class Digester {
  private final Map positions = new HashMap();
  private final Map lambdaVariables = new HashMap();
  private final Map digested = new IdentityHashMap();

  Digester(List inputs) {
    for (int i = inputs.size() - 1; i >= 0; i--) {
      positions.put(((Attribute) inputs.get(i)).exprId(), Integer.valueOf(i));
    }
  }

  String text(Object value) throws Exception {
    if (value == null || value instanceof ExprId || value instanceof QueryContext) return "";
    if (value instanceof Alias) return text(((Alias) value).child());
    if (value instanceof AttributeReference) return "" + positions.get(((Attribute) value).exprId());
    if (value instanceof Expression) {
      if (!digested.containsKey(value)) digested.put(value, hash(arguments((Expression) value)));
      return (String) digested.get(value);
    }
    if (value instanceof DataType) return ((DataType) value).catalogString();
    if (value instanceof StructField) return ((StructField) value).name() + text(((StructField) value).dataType());
    if (value instanceof UTF8String) return text(((UTF8String) value).getBytes());
    if (value instanceof byte[]) return "x" + Base64.getEncoder().encodeToString((byte[]) value);
    if (value instanceof String) return text(((String) value).getBytes(StandardCharsets.UTF_8));
    if (value instanceof scala.collection.Map) return hash(sorted(texts(Trees.list((scala.collection.Map) value))));
    if (value instanceof scala.collection.Iterable) return hash(texts(Trees.list((scala.collection.Iterable) value)));
    if (value instanceof scala.Product) return hash(fields((scala.Product) value));
    if (value.getClass().isArray()) {
      List elements = new ArrayList();
      for (int i = 0; i < Array.getLength(value); i++) elements.add(Array.get(value, i));
      return hash(texts(elements));
    }
    return value.toString().replaceAll("@[0-9a-f]+\\b|\\$\\$Lambda[\\w$/]*", "");
  }

  private List arguments(Expression expression) throws Exception {
    List parts = new ArrayList();
    if (expression instanceof Literal) {
      Literal literal = (Literal) expression;
      parts.add(text(literal.dataType()));
      parts.add(constant(literal.value(), literal.dataType()));
    } else if (expression instanceof In || expression instanceof InSet) {
      // A setting decides which of the two Spark uses, and a Python set has another order in each process.
      List children = Trees.list(expression.children());
      Expression tested = (Expression) children.remove(0);
      for (Object child : children) {
        boolean isLiteral = child instanceof Literal;
        parts.add(isLiteral ? constant(((Literal) child).value(), tested.dataType()) : text(child));
      }
      if (expression instanceof InSet) {
        for (Object each : Trees.list(((InSet) expression).hset())) parts.add(constant(each, tested.dataType()));
      }
      sorted(parts).add("IN " + text(tested));
    } else if (isInstant(expression)) {
      parts.add("the clock");
    } else if (expression instanceof NamedLambdaVariable) {
      ExprId id = ((NamedLambdaVariable) expression).exprId();
      if (!lambdaVariables.containsKey(id)) lambdaVariables.put(id, Integer.valueOf(lambdaVariables.size()));
      parts.add("lambda variable " + lambdaVariables.get(id));
    } else if (expression instanceof GetStructField) {
      parts.add("field " + ((GetStructField) expression).ordinal());
      parts.add(text(expression.children()));
    } else if (expression instanceof GetArrayStructFields) {
      parts.add("fields " + ((GetArrayStructFields) expression).ordinal());
      parts.add(text(expression.children()));
    } else if (expression instanceof PythonFuncExpression) {
      // The caller digests the function's code.
      parts.add("Python " + (expression instanceof PythonUDF ? ((PythonUDF) expression).evalType() : 0));
      parts.add(text(expression.dataType()) + text(expression.children()) + expression.deterministic());
    } else if (expression instanceof UserDefinedExpression) {
      parts.add("JVM " + ((UserDefinedExpression) expression).name());
      parts.add(text(expression.dataType()) + text(expression.children()) + expression.deterministic());
    } else {
      return fields((scala.Product) expression);
    }
    return parts;
  }

  /** The instant of a batch, as query/read/clock.py writes it. */
  private static boolean isInstant(Expression expression) {
    if (!(expression instanceof Coalesce)) return false;
    List children = Trees.list(expression.children());
    Object mark = children.get(children.size() - 1);
    return mark instanceof Literal && Long.valueOf(-123456789012345L).equals(((Literal) mark).value());
  }

  private String constant(Object value, DataType type) throws Exception {
    if (value == null) return "NULL";
    if (type instanceof UserDefinedType) return constant(value, ((UserDefinedType) type).sqlType());
    List parts = new ArrayList();
    if (type instanceof MapType) {
      parts.add(constant(((MapData) value).keyArray(), new ArrayType(((MapType) type).keyType(), true)));
      parts.add(constant(((MapData) value).valueArray(), new ArrayType(((MapType) type).valueType(), true)));
    } else if (type instanceof ArrayType) {
      for (int i = 0; i < ((ArrayData) value).numElements(); i++) {
        parts.add(member((SpecializedGetters) value, i, ((ArrayType) type).elementType()));
      }
    } else if (type instanceof StructType) {
      StructField[] fields = ((StructType) type).fields();
      for (int i = 0; i < fields.length; i++) parts.add(member((SpecializedGetters) value, i, fields[i].dataType()));
    } else {
      return "=" + text(value);
    }
    return hash(parts);
  }

  private String member(SpecializedGetters values, int position, DataType type) throws Exception {
    return constant(values.isNullAt(position) ? null : values.get(position, type), type);
  }

  private List fields(scala.Product product) throws Exception {
    List parts = texts(Trees.drain(product.productIterator()));
    parts.add(product.getClass().getName());
    return parts;
  }

  private List texts(List values) throws Exception {
    List parts = new ArrayList();
    for (Object value : values) parts.add(text(value));
    return parts;
  }

  private static List sorted(List parts) {
    Collections.sort(parts);
    return parts;
  }

  private static String hash(List parts) throws Exception {
    MessageDigest digest = MessageDigest.getInstance("SHA-256");
    for (Object part : parts) {
      digest.update((((String) part).length() + ":" + part).getBytes(StandardCharsets.UTF_8));
    }
    return "#" + Base64.getEncoder().encodeToString(digest.digest());
  }
}
