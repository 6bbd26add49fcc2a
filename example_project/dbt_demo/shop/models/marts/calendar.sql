-- depends_on: {{ ref('orders') }}
{% set span = run_query("select min(order_date), max(order_date) from " ~ ref('orders')).rows[0] if execute else [] %}

select explode(sequence(date '{{ span[0] }}', date '{{ span[1] }}')) as order_date
