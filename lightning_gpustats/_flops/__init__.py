"""MFUMonitor: counts the FLOPs of a few real steps, infers the others, and logs throughput."""
