"""The benchmarks' tasks: their problems, and the policy that each starts from."""
