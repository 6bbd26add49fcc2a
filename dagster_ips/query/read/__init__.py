"""Read the user's function as a tree of operators, from the plan that Spark's optimizer gives."""
