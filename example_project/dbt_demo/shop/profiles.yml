# Both targets run Spark in dbt's own process, with the settings of the demo's catalog.
shop:
  target: prod
  outputs:
    prod: &local
      type: spark
      method: session
      host: localhost
      schema: shop
      server_side_parameters: "{{ fromjson(env_var('SHOP_SPARK_CONFIG')) | as_native }}"
    reference:
      <<: *local
      schema: reference
