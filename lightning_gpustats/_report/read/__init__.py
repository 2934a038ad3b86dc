"""Reads a run's files into a `Run` and its summary. Start at `load.load_run`."""
