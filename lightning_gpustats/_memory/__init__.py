"""MemoryTracerCallback: where a step's memory goes, and why it ran out."""
