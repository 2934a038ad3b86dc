"""Divides the time in a `torch.profiler` trace by kind, module and operator. Nothing here imports torch.

`explain` runs the steps in order: `stream` parses the file, `events` keeps the events that bear on time, `calls` finds
the module and operator behind each, `work` divides the time among them, and `tables` adds it up.
"""
