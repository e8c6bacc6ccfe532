"""Files for the report to read: verl's dumps, a history, and the data that both came from."""

import json
import re

import numpy as np

from retain_grpo import PromptMemoryBank
from retain_grpo.core.groups import update_bank
from retain_grpo.core.rewards import Rewards
from retain_grpo.data.keys import identify
from retain_grpo.store.history_writer import History, PromptList

N = 8
SCRIPT = '</script><!--<script>alert("$x^$")</script><img src=x onerror=alert(1)>{{ 7 * 7 }}'
FORMULA = '=HYPERLINK("x","y"),\n"é😀"'
HOSTILE_SOURCE = "<a href='x'>source</a>"
# How many of 8 rollouts were right at steps 1 to 6.
RIGHT = {
    SCRIPT: [8, 8, 8, 8, 8, 0],
    FORMULA: [8, 8, 8, 0, 0, 0],
    "dips": [8, 8, 0, 0, 8, 8],
    "noisy": [8, 7, 6, 7, 8, 6],
    "never": [0, 0, 0, 0, 0, 0],
}


def data_row(text, source="sums"):
    return {
        "data_source": source,
        "prompt": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}],
        "reward_model": {"style": "rule", "ground_truth": "7"},
    }


ROWS = {text: data_row(text, HOSTILE_SOURCE if text == SCRIPT else "sums") for text in RIGHT}


def rendered(text):
    """A ChatML prompt, decoded without its special tokens."""
    return f"system\nBe brief.\nuser\n{text}\nassistant\n"


def rollout(text, step, score, **more):
    output = f"{'<b>right' if score > 0 else '-wrong'} at {step}"
    return {"input": rendered(text), "output": output, "gts": "7", "score": float(score), "step": step, **more}


def write_dump(folder, step, rows):
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / f"{step}.jsonl").open("w", encoding="utf-8") as stream:
        stream.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def write_dumps(folder, right, validation=False, n=N):
    """As the V1 trainer does. `right` has each text's successes from step 1 on, with None where it was not drawn."""
    for step, counts in enumerate(zip(*right.values(), strict=True), start=1):
        rows = []
        for group, (text, count) in enumerate(zip(right, counts, strict=True)):
            for sample in range(0 if count is None else n):
                score = float(sample < count)
                extra = {"reward": score, "acc": score} if validation else {}
                rows.append(rollout(text, step, score, **extra, uid=f"{group}-{step}_{sample}_0"))
        write_dump(folder, step, rows)
    return folder


def write_history(folder, right, rows=None, protected=(), slips=None, intervals=None, first_step=1):
    """`protected` texts are never trained on. `slips` is {step: {text: slip}}, and `intervals` {text: its rest}."""
    prompts = {text: identify((rows or {}).get(text) or data_row(text)) for text in right}
    keys = {text: prompt.key for text, prompt in prompts.items()}
    rests = {keys[text]: rest for text, rest in (intervals or {}).items()}
    bank = PromptMemoryBank(N)
    history = History(folder)
    trained = [key for text, key in keys.items() if text not in protected]
    history.begin(PromptList({each.key: each for each in prompts.values()}, trained, [keys[t] for t in protected]), [])
    for step, counts in enumerate(zip(*right.values(), strict=True), start=first_step):
        drawn = {text: count for text, count in zip(right, counts, strict=True) if count is not None}
        rewards = [sample < count for count in drawn.values() for sample in range(N)]
        groups = update_bank(bank, Rewards.of([keys[text] for text in drawn for _ in range(N)], rewards))
        history.record(
            step, groups, bank.are_mastered(groups.after), np.array([rests.get(key, 0) for key in groups.keys])
        )
        history.record_slip(step, {keys[text]: slip for text, slip in (slips or {}).get(step, {}).items()})
        history.flush(step)
    return keys


def data_in(path):
    """What a page holds of each run."""
    return json.loads(re.search(r'id="data">(.*?)</script>', path.read_text(encoding="utf-8"), re.DOTALL)[1])


def drawn(rates, n=8, seed=0):
    """For `write_dumps`: successes at the true `rates`, which has a list for each text. None stays None."""
    rng = np.random.default_rng(seed)
    return {text: [None if rate is None else rng.binomial(n, rate) for rate in each] for text, each in rates.items()}


def alike(name, prompts, right):
    return {f"{name} {number}": right for number in range(prompts)}


def flags_of(run):
    return [advice["flags"] for advice in run["advice"]]
