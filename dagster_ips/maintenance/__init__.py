"""The job that compacts targets and expires their snapshots."""
