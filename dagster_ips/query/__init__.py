"""The user's query: read it, derive its incremental plan, and replay its operators over changed rows."""
