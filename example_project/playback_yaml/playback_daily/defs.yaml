type: dagster_ips.IncrementalAssetComponent

attributes:
  table: analytics.playback_daily
  description: One row per event, filed under the day on which it happened.
  group_name: playback
  sources:
    events: raw.playback
  lookups:
    excluded: raw.test_accounts
  strategy: {type: MergeRows, keys: [event_id], latest_by: received_at}
  query: |
    SELECT *, to_date(event_ts) AS event_date
    FROM events LEFT ANTI JOIN excluded USING (account_id)
  partition_by: [event_date]
  partitions_def: {type: daily, start_date: 2025-01-01, end_date: 2025-03-01}
  partition_expr: event_date
  audits:
    - name: seconds_fit_in_a_day
      expect: seconds BETWEEN 0 AND 86400
