"""What `eval`, `compare`, `precompute` and `convert` do. None of them needs a trainer."""
