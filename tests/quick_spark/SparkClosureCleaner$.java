package org.apache.spark.util;

/**
 * Takes the place of Spark's closure cleaner, which parses a class file and serializes the closure for each
 * RDD operation. It matters only to closures that users write in Scala, and PySpark has none.
 */
public final class SparkClosureCleaner$ {
    public static final SparkClosureCleaner$ MODULE$ = new SparkClosureCleaner$();

    public void clean(Object closure, boolean checkSerializable, boolean cleanTransitively) {}

    public boolean clean$default$2() {
        return true;
    }

    public boolean clean$default$3() {
        return true;
    }
}
