{{ config(materialized='incremental', incremental_strategy='merge', unique_key='order_id', partition_by='months(order_date)') }}

select * from {{ ref('paid_orders') }}
{% if is_incremental() %}
where order_date >= (select max(order_date) - 3 from {{ this }})
{% endif %}
