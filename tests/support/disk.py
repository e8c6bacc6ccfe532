"""What a run's memory takes on disk."""

_OURS = ["prompt_history/*", "**/*.tokens", "*/prompt_memory_bank.json", "*/retain_state.npz"]


def our_bytes(run_dir):
    """The bytes of our files in a run's folder, with each counted once however many names it has."""
    files = [path.stat() for pattern in _OURS for path in run_dir.glob(pattern)]
    return sum({each.st_ino: each.st_size for each in files}.values())
