"""GPUStatsMonitor: what the cards, the allocator and the host are doing."""
