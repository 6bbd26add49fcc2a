"""What an operator can ask of incremental assets: status, plan, verify, reset and clean."""
