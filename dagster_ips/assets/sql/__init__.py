"""Assets and views that are written in SQL."""
