"""Tell whether a function or its query has changed, and whether a schema change alters its result."""
