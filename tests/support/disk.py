"""What a folder takes on disk."""


def used_bytes(folder, pattern="*"):
    """The bytes of the files anywhere in a folder, with each counted once however many names it has."""
    files = [path.stat() for path in folder.rglob(pattern) if path.is_file()]
    return sum({each.st_ino: each.st_size for each in files}.values())
