"""What `eval`, `compare` and `precompute` do. None of them needs a trainer."""
