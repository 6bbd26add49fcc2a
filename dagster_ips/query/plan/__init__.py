"""Cut a query into stages that can be maintained incrementally, and explain them."""
