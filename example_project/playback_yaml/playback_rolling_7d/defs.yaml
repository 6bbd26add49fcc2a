type: dagster_ips.IncrementalAssetComponent

attributes:
  table: analytics.playback_rolling_7d
  description: For each day on which an account watched, its viewing in the week up to that day.
  group_name: playback
  sources:
    totals: analytics.playback_daily_agg
  strategy: {type: RecomputeRange, column: event_date, preceding: 6}
  query: week.sql
  partition_by: [event_date]
  partitions_def: {type: daily, start_date: 2025-01-01, end_date: 2025-03-01}
  partition_expr: event_date
  audits:
    - name: at_most_seven_active_days
      expect: active_days BETWEEN 1 AND 7
