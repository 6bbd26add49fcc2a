"""Compute an operator's rows and its change, by running the user's own plan nodes over other inputs."""
