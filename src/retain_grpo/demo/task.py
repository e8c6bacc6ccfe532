"""The demo's tasks: sums and differences such as 57+2 and 57-2, and a tiny model that is unsure of the last digit."""

import random
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from retain_grpo.runs.data_files import write_rows

if TYPE_CHECKING:
    from retain_grpo.demo.tiny_model import TinyModel

# None needs a carry. So even a tiny model learns the rule, and can answer prompts that it has never seen.
_PAIRS = [(a, b) for a in range(10, 100) for b in range(5) if b <= a % 10 <= 9 - b]
random.Random(0).shuffle(_PAIRS)
_SUMS = [(f"{a}+{b}=", str(a + b)) for a, b in _PAIRS]
_DIFFERENCES = [(f"{a}-{b}=", str(a - b)) for a, b in _PAIRS]
HELD_OUT_SUMS, _TAUGHT_SUMS = _SUMS[:64], _SUMS[64:]
HELD_OUT_DIFFERENCES, _TAUGHT_DIFFERENCES = _DIFFERENCES[:64], _DIFFERENCES[64:]
SUMS = _TAUGHT_SUMS[:128]
DIFFERENCES = _TAUGHT_DIFFERENCES[:128]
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


def write_both_tasks(folder: Path) -> None:
    """A file of sums and one of differences, and for each a file of held-out prompts under the same source."""
    write_prompts(folder / "sums.parquet", SUMS, "sums")
    write_prompts(folder / "differences.parquet", DIFFERENCES, "differences")
    write_prompts(folder / "held_out_sums.parquet", HELD_OUT_SUMS, "sums")
    write_prompts(folder / "held_out_differences.parquet", HELD_OUT_DIFFERENCES, "differences")


def half_taught_model(width: int = 32, knows_sums: bool = False) -> "TinyModel":
    """A tiny model that gets about half of the differences right, and half of the sums unless it `knows_sums`.

    It learns both rules, and then goes to a teacher who often guesses the last digit. It sees no held-out prompt.
    """
    from retain_grpo.demo.tiny_model import TinyModel

    rng = random.Random(0)

    def lessons(count: int, guessed_signs: str) -> Iterator[list[tuple[str, str]]]:
        for _ in range(count):
            lesson = []
            for prompt, answer in rng.sample(_TAUGHT_SUMS + _TAUGHT_DIFFERENCES, 64):
                guesses = prompt[2] in guessed_signs and rng.random() >= 0.5
                lesson.append((prompt, answer[0] + str(rng.randrange(10)) if guesses else answer))
            yield lesson

    tiny = TinyModel(seed=0, width=width)
    tiny.teach(lessons(700, guessed_signs=""))
    tiny.teach(lessons(200, guessed_signs="+-"))
    if knows_sums:
        tiny.teach(lessons(100, guessed_signs="-"))
    return tiny
