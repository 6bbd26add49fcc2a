"""The operations behind the command line: status, plan, explain, verify, reset, clean and doctor."""
