"""Where a writer gets the query's rows: from the derived plan, or by calling the function on slices."""
