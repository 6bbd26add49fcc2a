select id as order_id, customer_id, order_date, status, cast(cents / 100 as decimal(12, 2)) as amount
from {{ source('raw', 'orders') }}
