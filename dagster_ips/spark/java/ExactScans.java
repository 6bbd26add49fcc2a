// Let Iceberg skip files, and have Spark judge every row. exact_scans.py gives the reasons.
// Spark's Janino compiles this file at run time. Janino has no lambdas and no generics.

import java.lang.reflect.*;
import java.util.*;
import org.apache.spark.sql.catalyst.trees.TreeNode;
import org.apache.spark.sql.connector.catalog.Table;
import org.apache.spark.sql.connector.expressions.Expression;
import org.apache.spark.sql.connector.expressions.Literal;
import org.apache.spark.sql.connector.expressions.NamedReference;
import org.apache.spark.sql.connector.expressions.Transform;
import org.apache.spark.sql.connector.expressions.aggregate.Aggregation;
import org.apache.spark.sql.connector.expressions.filter.Predicate;
import org.apache.spark.sql.execution.datasources.v2.DataSourceV2Relation;
import org.apache.spark.unsafe.types.UTF8String;

public class ExactScans extends scala.runtime.AbstractFunction1 {
  /** The plan, with each Iceberg table behind a `Gate`. */
  public Object apply(Object plan) {
    TreeNode node = (TreeNode) plan;
    if (!(node instanceof DataSourceV2Relation)) return node.mapChildren(this);
    scala.Product relation = (scala.Product) node;
    Object[] arguments = new Object[relation.productArity()];
    for (int i = 0; i < arguments.length; i++) arguments[i] = relation.productElement(i);
    if (Proxy.isProxyClass(arguments[0].getClass())) return node;
    arguments[0] = new Gate(arguments[0], arguments[0]).proxy();
    return node.makeCopy(arguments);
  }
}

/** Stands between Spark and a table or its scan builder, and holds back what Iceberg would answer wrongly. */
class Gate implements InvocationHandler {
  private static final List INEXACT_TYPES = Arrays.asList(new String[] {"float", "double", "uuid"});
  private static final long GREGORIAN_DAY = -141426L; // 1582-10-16, in days since the epoch.
  private final Object table;
  private final Object delegate;

  Gate(Object table, Object delegate) {
    this.table = table;
    this.delegate = delegate;
  }

  Object proxy() {
    Set interfaces = new LinkedHashSet();
    for (Class type = delegate.getClass(); type != null; type = type.getSuperclass()) {
      for (Class each : type.getInterfaces()) {
        if (Modifier.isPublic(each.getModifiers())) interfaces.add(each);
      }
    }
    return Proxy.newProxyInstance(
        delegate.getClass().getClassLoader(), (Class[]) interfaces.toArray(new Class[0]), this);
  }

  public Object invoke(Object proxy, Method method, Object[] arguments) throws Throwable {
    String name = method.getName();
    try {
      if (name.equals("equals")) {
        Object other = arguments[0];
        if (other == null || !Proxy.isProxyClass(other.getClass())) return Boolean.FALSE;
        Object handler = Proxy.getInvocationHandler(other);
        return Boolean.valueOf(handler instanceof Gate && delegate.equals(((Gate) handler).delegate));
      }
      if (name.equals("newScanBuilder")) return new Gate(table, method.invoke(delegate, arguments)).proxy();
      if (name.equals("pushPredicates")) {
        List safe = new ArrayList();
        for (Predicate each : (Predicate[]) arguments[0]) {
          if (isSafe(each, false)) safe.add(each);
        }
        method.invoke(delegate, new Object[] {safe.toArray(new Predicate[0])});
        return arguments[0]; // Spark evaluates the predicates that are returned.
      }
      if (name.equals("pushAggregation")) {
        for (Expression each : ((Aggregation) arguments[0]).aggregateExpressions()) {
          if (!isSafe(each, false)) return Boolean.FALSE;
        }
      }
      return method.invoke(delegate, arguments);
    } catch (InvocationTargetException thrown) {
      throw thrown.getCause();
    }
  }

  private boolean isSafe(Expression expression, boolean isNegated) throws Exception {
    if (expression instanceof NamedReference) return !INEXACT_TYPES.contains(icebergType((NamedReference) expression));
    String operator = expression instanceof Predicate ? ((Predicate) expression).name() : "";
    if (isNegated && operator.equals("<=>")) return false;
    boolean keepsNulls = operator.equals(isNegated ? "IS_NOT_NULL" : "IS_NULL");
    if (keepsNulls && isOnNestedField(expression)) return false;
    for (Expression child : expression.children()) {
      if (!isSafe(child, isNegated || operator.equals("NOT"))) return false;
      if (isBeforeGregorianCalendar(child)) return false;
      if (isNonAsciiText(child) && !isOnIdentityPartition(expression)) return false;
    }
    return true;
  }

  private static boolean isOnNestedField(Expression predicate) {
    for (NamedReference column : predicate.references()) {
      if (column.fieldNames().length > 1) return true;
    }
    return false;
  }

  private static boolean isBeforeGregorianCalendar(Expression expression) {
    if (!(expression instanceof Literal) || ((Literal) expression).value() == null) return false;
    String type = ((Literal) expression).dataType().typeName();
    long unitsPerDay = type.equals("date") ? 1L : type.startsWith("timestamp") ? 86400000000L : 0L;
    return unitsPerDay > 0 && ((Number) ((Literal) expression).value()).longValue() < GREGORIAN_DAY * unitsPerDay;
  }

  private static boolean isNonAsciiText(Expression expression) {
    Object value = expression instanceof Literal ? ((Literal) expression).value() : null;
    if (!(value instanceof UTF8String)) return false;
    for (byte each : ((UTF8String) value).getBytes()) {
      if (each < 0) return true;
    }
    return false;
  }

  /** Each file then holds one value of the column, which its partition gives exactly. */
  private boolean isOnIdentityPartition(Expression predicate) {
    for (Transform partition : ((Table) table).partitioning()) {
      boolean isSameColumn = Arrays.toString(partition.references()).equals(Arrays.toString(predicate.references()));
      if (isSameColumn && partition.name().equals("identity")) return true;
    }
    return false;
  }

  /** By reflection, as Iceberg's classes need not be visible to the class loader of Spark's own. */
  private String icebergType(NamedReference column) throws Exception {
    Method getTable = table.getClass().getMethod("table", new Class[0]);
    getTable.setAccessible(true);
    Object iceberg = getTable.invoke(table, new Object[0]);
    Object schema = getTable.getReturnType().getMethod("schema", new Class[0]).invoke(iceberg, new Object[0]);
    String path = "";
    for (String part : column.fieldNames()) path += (path.isEmpty() ? "" : ".") + part;
    return "" + schema.getClass().getMethod("findType", new Class[] {String.class}).invoke(schema, new Object[] {path});
  }
}
