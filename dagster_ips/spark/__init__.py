"""Building blocks on PySpark's public API: sessions, deltas, key sets, DDL, staged writes and audits."""
