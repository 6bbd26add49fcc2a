"""Read the query, derive its plan, and check that the batch can build on the stored rows."""
