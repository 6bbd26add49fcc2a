type: dagster_ips.IPSComponent

attributes:
  catalog:
    local: warehouse
    # Sized for a laptop.
    spark_properties:
      spark.sql.session.timeZone: UTC
      spark.sql.shuffle.partitions: 2
      spark.ui.enabled: false
      spark.driver.bindAddress: 127.0.0.1
      spark.driver.host: 127.0.0.1
  sensor:
    minimum_interval_seconds: 5
