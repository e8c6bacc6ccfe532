"""What a run's memory takes on disk."""

_OURS = ["prompt_history/*", "**/*.tokens", "*/prompt_memory_bank.json", "*/retain_state.npz"]


def our_bytes(run_dir):
    """The bytes of our files in a run's folder, with each counted once however many names it has."""
    return _bytes_of(path for pattern in _OURS for path in run_dir.glob(pattern))


def used_bytes(folder, pattern="*"):
    """The bytes of the files anywhere in a folder, counted in the same way."""
    return _bytes_of(path for path in folder.rglob(pattern) if path.is_file())


def _bytes_of(paths):
    files = [path.stat() for path in paths]
    return sum({each.st_ino: each.st_size for each in files}.values())
