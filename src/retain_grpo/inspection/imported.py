"""Makes a memory from a finished run's dumps or history, as if the run had had one."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from retain_grpo.core.bank import PromptMemoryBank
from retain_grpo.core.groups import groups_of_counts
from retain_grpo.core.kept import KeptResponses
from retain_grpo.core.schedule import PromptScheduler
from retain_grpo.core.settings import MemorySettings
from retain_grpo.runs.data_files import DataFiles
from retain_grpo.runs.prompt_set import TRAINING, PromptSet
from retain_grpo.runs.run import Run
from retain_grpo.store import bank_file, checkpoint, state_file
from retain_grpo.tables.cells import Row
from retain_grpo.util.errors import RetainError
from retain_grpo.util.files import scratch_folder

LONGEST_REST = 8  # sweeps. A run with a lower `review_max_interval` shortens the rests to that


@dataclass(frozen=True)
class Imported:
    """The memory of the data's prompts that a run sampled, and an account of the others, each counted by its reason."""

    bank: PromptMemoryBank
    schedule: PromptScheduler
    data_left_out: Counter[str]
    run_left_out: Counter[str]

    def write(self, folder: Path) -> None:
        """Create `folder`, whole or not at all. It has a checkpoint's two files, with no step and no responses."""
        state = state_file.State(sampler={"scheduler": self.schedule.state_dict(), "pending": []})
        folder.parent.mkdir(parents=True, exist_ok=True)
        with scratch_folder(folder.parent) as scratch:
            draft = scratch / "memory"
            bank_file.write(draft / checkpoint.BANK_FILE, self.bank)
            state_file.write(draft / checkpoint.STATE_FILE, None, state, KeptResponses())
            draft.replace(folder)


def training_set(run: Run) -> PromptSet:
    """The run's training prompts. Raises RetainError if its files do not show how they fared."""
    prompts = run.sets[0]
    if prompts.name != TRAINING:
        raise RetainError(f"{run.files.folder} has no dumps of training. Name trainer.rollout_data_dir's folder.")
    if prompts.doubt:
        raise RetainError(f"Cannot import {run.files.folder}: {prompts.doubt}.")
    return prompts


def import_memory(prompts: PromptSet, data: DataFiles) -> Imported:
    """Take a new bank and schedule through the run's visits to the prompts in `data`, step by step."""
    table = prompts.prompts[prompts.length > 0]
    in_data = table.key.isin(data.texts)
    matched = table[in_data & ~table.pooled]
    pooled = {other for key in table.key[in_data & table.pooled] for other in data.alike[key]}
    if matched.empty:
        raise RetainError(
            f"None of the run's {len(table):,} prompts is in --data. A prompt matches by its text and ground truth, "
            "and in a history also by its data_source and index. Give the run's data.train_files."
        )
    visits = prompts.visits.assign(key=matched.key.reindex(prompts.visits.prompt).to_numpy()).dropna(subset="key")
    visits = _with_copies(visits, data)

    n = max(2, int(visits["count"].mode()[0]))
    bank = PromptMemoryBank(rollout_n=n)
    bank.pools_visits = n == 2  # by a pair's own threshold, a pass rate of a half would count as mastered
    bank.measured_with = {"n": n}
    schedule = PromptScheduler(bank, visits.key.unique().tolist(), MemorySettings(review_max_interval=LONGEST_REST))
    for _, of_step in visits.groupby("step"):
        sums = of_step.groupby("key")[["count", "successes", "reward"]].sum()
        means = sums.reward.to_numpy(np.float64) / sums["count"].to_numpy()
        count, successes = (sums[name].to_numpy(np.int64) for name in ("count", "successes"))
        schedule.record(groups_of_counts(bank, sums.index.tolist(), count, successes, means.clip(0, 1)))

    same_text = "share their text with others that differ in an image, so the dumps cannot tell them apart"
    unsampled = "were never sampled, or are spelt otherwise in the run's files"
    lacking = (key for key in data.texts if key not in bank)
    data_left_out = Counter(same_text if key in pooled else unsampled for key in lacking)
    run_left_out = Counter({"are in none of the --data files, or in doubt": int((~in_data).sum())})
    return Imported(bank, schedule, data_left_out, +run_left_out)


def _with_copies(visits: pd.DataFrame, data: DataFiles) -> pd.DataFrame:
    """The `visits`, and the same for each row with none that repeats a prompt under another index or source."""
    visited = set(visits.key)
    pairs = []
    for first, alike in data.alike.items():
        if first == alike[0] and first not in data.pooled and (seen := [key for key in alike if key in visited]):
            pairs += [(key, seen[0]) for key in alike if key not in visited]
    copies = pd.DataFrame(pairs, columns=["copy", "key"])
    repeated = visits.merge(copies, on="key").drop(columns="key").rename(columns={"copy": "key"})
    return pd.concat([visits, repeated], ignore_index=True) if len(repeated) else visits


def right_transcripts(prompts: PromptSet, data: DataFiles, prompt_key: str) -> tuple[list[Row], Counter[str]]:
    """A chat for each prompt in `data` that has a right response in the dumps, with its latest that is not overlong.

    A prompt that stands in several sources has a chat in each. Also returns how many prompts were left out, by
    the reason.
    """
    assert prompts.find_response is not None, "the caller checks that there are dumps"
    table = prompts.prompts
    solved = table[(prompts.total("successes", 0, prompts.length) > 0) & ~table.pooled].drop_duplicates("key")
    rows = data.rows(set(solved.key))
    chats = []
    left_out: Counter[str] = Counter()
    for prompt, key in solved.key[solved.key.isin(rows)].items():
        row = rows[key]
        response = prompts.find_response(prompt, 0, int(prompts.visits.step.max()), True)
        is_overlong = False
        while response is not None and response.right and response.overlong:
            is_overlong = True
            response = prompts.find_response(prompt, 0, response.step - 1, True)
        if is_overlong and not (response and response.right):
            left_out["have only right responses that the dumps mark `overlong`"] += 1
        elif response is None or not response.right or not response.text.strip():
            left_out["have no right response in the dumps"] += 1
        elif "single_turn" not in (row.get("agent_name") or "single_turn"):
            left_out["used an agent loop, whose tools' words a dump does not tell from the model's"] += 1
        elif not _is_text_chat(row[prompt_key]) or any(row.get(name) for name in ("images", "videos", "audios")):
            left_out["are not chats of text alone"] += 1
        else:
            messages = [*row[prompt_key], {"role": "assistant", "content": response.text}]
            sources = dict.fromkeys(data.sources[each] for each in (key, *table.copies[prompt]))
            chats += [{"data_source": source, "messages": messages} for source in sources]
    return chats, left_out


def _is_text_chat(prompt: object) -> bool:
    turns = prompt if isinstance(prompt, list) else [prompt]
    return all(isinstance(turn, dict) and isinstance(turn.get("content"), str) for turn in turns)
