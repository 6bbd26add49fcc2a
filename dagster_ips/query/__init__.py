"""The user's query: call it, and inspect its plan and its errors. Only this package may use py4j."""
