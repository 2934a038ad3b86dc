"""TimeTracerCallback: records a few steps with `torch.profiler`, and has the trace explained."""
