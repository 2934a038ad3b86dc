"""The session, which turns a loop's events into batches and rows, and the base of the callbacks."""
