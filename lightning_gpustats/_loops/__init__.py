"""`monitor()`, which connects Fabric and plain loops to a session, and the entry point for `GPUSTATS=1`."""
