"""What the benchmarks share: the in-process trainer and its methods, the driver of main_ppo, and results."""
