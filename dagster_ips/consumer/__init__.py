"""The capture API: read a table's changes and commit a cursor, with no Dagster run."""
