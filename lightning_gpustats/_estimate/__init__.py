"""`estimate_memory`: makes dry runs of a few training steps with no card, and replays their memory allocations."""
