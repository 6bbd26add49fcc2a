"""The strategies. Each turns the change in the sources into an `Edit` of the target, and writes nothing."""
