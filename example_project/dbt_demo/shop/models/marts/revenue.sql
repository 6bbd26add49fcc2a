select region, order_date, count(*) as orders, sum(amount) as amount
from {{ ref('orders') }}
join {{ ref('customers') }} on customers.id = orders.customer_id
group by region, order_date
