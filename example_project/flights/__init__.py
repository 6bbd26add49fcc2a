"""The flights out of New York in 2013, as a table whose rows are updated and deleted."""
