"""The `reset` command."""
