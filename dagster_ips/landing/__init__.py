"""Land a stream in an Iceberg table, exactly once."""
