"""Translate PyIceberg's catalog properties into Spark's settings."""
