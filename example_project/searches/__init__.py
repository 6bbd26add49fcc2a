"""Searches in the last week, and daily counts that outlive the raw events."""
