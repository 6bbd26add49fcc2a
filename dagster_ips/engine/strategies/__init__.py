"""The strategies that users declare. Each is plain data, and names the writer for its kind of target."""
