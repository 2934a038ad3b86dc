"""Divides the time in a `torch.profiler` trace by kind, module and operator. Nothing here imports torch.

`explain` runs the steps in order: `events` parses the file and keeps the events that bear on time, `calls` finds the
module and operator behind each event, `work` divides the time among them, and `tables` adds it up.
"""
