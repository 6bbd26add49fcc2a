name: shop
profile: shop

flags:
  send_anonymous_usage_stats: false

models:
  shop:
    +file_format: iceberg
    staging:
      +materialized: view
    marts:
      +materialized: table

seeds:
  +file_format: iceberg
