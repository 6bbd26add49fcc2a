"""The writer for a change feed of inserts, updates, deletes and truncates."""
