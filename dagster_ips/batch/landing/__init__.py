"""Land a stream in a table, exactly once."""
