SELECT event_date, account_id, count(*) AS plays, sum(seconds) AS seconds
FROM plays
GROUP BY event_date, account_id
