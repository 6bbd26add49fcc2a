"""Strategies: each fixes the slice that a function reads, and how its result is written."""
