select order_date, coalesce(sum(orders), 0) as orders
from {{ ref('calendar') }}
left join {{ ref('revenue') }} using (order_date)
group by order_date
