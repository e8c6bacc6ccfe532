"""The benchmark `speed`: what the memory costs, as ratios to peers in the same run."""
