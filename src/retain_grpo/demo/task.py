"""The demo's tasks: sums and differences of two digits, learnt from a teacher who is right half the time."""

import random
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from retain_grpo.runs.data_files import write_rows

if TYPE_CHECKING:
    from retain_grpo.demo.tiny_model import TinyModel

SUMS = [(f"{a}+{b}=", str(a + b)) for a in range(8) for b in range(8)]
DIFFERENCES = [(f"{a}-{b}=", str(abs(a - b))) for a in range(8) for b in range(8)]
# For a small pretrained model with a pass-through chat template: two worked products, then one to finish.
PRODUCTS = [(f"2 * 3 = 6\n11 * 6 = 66\n{a} * {b} =", str(a * b)) for a in range(2, 16) for b in range(2, 16)]


def write_prompts(path: Path, examples: Iterable[tuple[str, str]], data_source: str = "demo") -> None:
    """(prompt, answer) pairs as a verl parquet file."""
    rows = [
        {
            "data_source": data_source,
            "prompt": [{"role": "user", "content": prompt}],
            "reward_model": {"style": "rule", "ground_truth": answer},
            "extra_info": {"index": index},
        }
        for index, (prompt, answer) in enumerate(examples)
    ]
    write_rows(path, rows)


def half_taught_model(width: int = 32) -> "TinyModel":
    """A tiny model that gets about half of the sums and differences right."""
    from retain_grpo.demo.tiny_model import TinyModel

    rng = random.Random(0)
    tiny = TinyModel(seed=0, width=width)

    def lesson() -> list[tuple[str, str]]:
        examples = rng.sample(SUMS + DIFFERENCES, 64)
        return [(prompt, answer if rng.random() < 0.5 else str(rng.randrange(15))) for prompt, answer in examples]

    tiny.teach(lesson() for _ in range(900))
    return tiny
