"""Seeded damage to a file, of the kinds that disks and copies do."""

import os

import numpy as np


def flip(path, offset, bit=0):
    """Flip a bit as a disk would: in every hard link, and with no change of the file's times."""
    before = path.stat()
    with path.open("r+b") as stream:
        stream.seek(offset)
        byte = stream.read(1)[0]
        stream.seek(offset)
        stream.write(bytes([byte ^ (1 << bit)]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def damaged_copies(content, count, seed=0):
    """Yields `count` versions of the bytes: a flipped bit, a zeroed or lost stretch, or a cut end."""
    rng = np.random.default_rng(seed)
    for number in range(count):
        at, length = int(rng.integers(len(content))), int(rng.integers(1, 40))
        before, after = content[:at], content[at + length :]
        flipped = before + bytes([content[at] ^ (1 << int(rng.integers(8)))]) + content[at + 1 :]
        zeroed = before + bytes(len(content[at : at + length])) + after
        yield (flipped, flipped, zeroed, before + after, before)[number % 5]


def each_damage(path, count):
    """Damages the file anew before each turn of a loop, and puts it back at the end."""
    content = path.read_bytes()
    for damaged in damaged_copies(content, count):
        if damaged != content:
            path.write_bytes(damaged)
            yield
    path.write_bytes(content)
