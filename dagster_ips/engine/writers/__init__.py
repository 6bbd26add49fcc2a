"""Each writer turns the query's change into an edit of one kind of target. None of them touches a table."""
