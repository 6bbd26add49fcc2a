"""A change feed in Debezium's shape, kept as a current table and as a history."""
