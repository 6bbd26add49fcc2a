SELECT event_date, account_id, count(*) OVER week AS active_days, sum(seconds) OVER week AS seconds
FROM totals
WINDOW week AS (
    PARTITION BY account_id ORDER BY unix_date(event_date) RANGE BETWEEN 6 PRECEDING AND CURRENT ROW
)
