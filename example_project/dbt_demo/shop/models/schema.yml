sources:
  - name: raw
    tables:
      - name: orders
      - name: customers

models:
  - name: orders
    description: One row for each paid order.
    config:
      # These tables are so small that a rebuild would otherwise be chosen for its cost.
      meta: &incremental
        dagster_ips:
          strategy: {type: Auto, refresh: incremental}
    columns:
      - name: order_id
        data_tests: [unique]
      - name: amount
        data_tests: [not_null]
      - name: customer_id
        data_tests:
          - relationships:
              arguments: {to: "ref('customers')", field: id}
  - name: customers
    config: {meta: *incremental}
    columns:
      - name: region
        data_tests:
          - not_null:
              config: {severity: warn}
  - name: revenue
    config: {meta: *incremental}
  - name: orders_per_day
    config: {meta: *incremental}
  - name: stg_customers
    columns:
      - name: id
        data_tests: [unique]
