with customers as (
    select {{ columns_except(ref('stg_customers'), ['email']) }} from {{ ref('stg_customers') }}
)

select customers.*, regions.region
from customers
left join {{ ref('regions') }} on regions.country = customers.country
