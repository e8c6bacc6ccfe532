"""Writes what the tutorial starts from: a tiny model that can do sums, and is half right on differences.

python examples/tutorial_files.py runs/tutorial
"""

import sys
from pathlib import Path

from retain_grpo.demo import task

folder = Path(sys.argv[1])
task.write_both_tasks(folder)
if not (folder / "model").exists():
    task.half_taught_model(knows_sums=True).save(folder / "model")
