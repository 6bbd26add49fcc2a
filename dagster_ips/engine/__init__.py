"""Turn a batch into an edit of its target. An input gives the query's rows, and a writer makes the edit."""
