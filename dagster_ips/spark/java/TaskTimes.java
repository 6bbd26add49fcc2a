// Sum the time of a Spark context's finished tasks.
// Spark's Janino compiles this file at run time. Janino has no lambdas and no generics.

import org.apache.spark.executor.TaskMetrics;
import org.apache.spark.scheduler.SparkListener;
import org.apache.spark.scheduler.SparkListenerTaskEnd;

public class TaskTimes extends SparkListener {
  private long cpuNanos, runMillis;

  public synchronized void onTaskEnd(SparkListenerTaskEnd end) {
    TaskMetrics metrics = end.taskMetrics();
    if (metrics == null) return; // A task that was lost has none.
    cpuNanos += metrics.executorCpuTime();
    runMillis += metrics.executorRunTime();
  }

  public synchronized double seconds(boolean onlyCpu) {
    return onlyCpu ? cpuNanos / 1e9 : runMillis / 1e3;
  }
}
