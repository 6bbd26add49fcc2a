"""The calls into Spark's JVM that PySpark has no API for. Spark Connect offers none of them."""
