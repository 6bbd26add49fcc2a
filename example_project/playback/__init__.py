"""Playback events that arrive late, cleaned, summed by day, and summed over a rolling week."""
