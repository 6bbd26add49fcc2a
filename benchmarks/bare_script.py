"""One stage's write as a plain PySpark script: `bare_script.py SETTINGS SOURCE TARGET FIRST_ID`."""

import json
import sys

from pyspark.sql import SparkSession, functions as F

if __name__ == "__main__":
    settings, source, target, first_id = sys.argv[1:]
    spark = SparkSession.builder.config(map=json.loads(settings)).getOrCreate()
    rows = spark.table(source).where(F.col("id") >= int(first_id))
    rows.withColumn("hops", F.col("hops") + 1).writeTo(target).append()
