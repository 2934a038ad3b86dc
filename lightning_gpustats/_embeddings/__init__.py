"""EmbeddingStatsMonitor: finds embedding tables, and measures their rows and memory."""
