"""The tables that an asset keeps beside its target: state tables and the quarantine table."""
