"""What a run's writers and readers share: keys, units and the schema of the run files. Nothing here imports torch."""
