type: dagster_ips.IcebergSourceComponent

attributes:
  table: raw.playback
  description: "Playback events as they arrive: some late, some twice."
  group_name: playback
---
type: dagster_ips.IcebergSourceComponent

attributes:
  table: raw.test_accounts
  description: Accounts whose viewing does not count.
  group_name: playback
