"""Read a batch's sources and lookups: their old rows, their new rows and the change between them."""
