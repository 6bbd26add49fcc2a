"""Compute the edits of the target and of its state tables. Nothing is written."""
