"""Real servers on loopback ports, installed on first use. Each is a context manager that stops it."""
