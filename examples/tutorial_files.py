"""Writes what the tutorial starts from: a tiny model that can do sums, and is half right on differences.

python examples/tutorial_files.py runs/tutorial
"""

import sys
from pathlib import Path

from retain_grpo.demo import task

folder = Path(sys.argv[1])
task.write_prompts(folder / "sums.parquet", task.SUMS, data_source="sums")
task.write_prompts(folder / "differences.parquet", task.DIFFERENCES, data_source="differences")
if not (folder / "model").exists():
    tiny = task.half_taught_model()
    tiny.teach([task.SUMS] * 40)
    tiny.save(folder / "model")
