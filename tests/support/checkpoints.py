"""A run's folder, written with no trainer. The stand-in for verl saves and rotates weights in verl's order."""

import shutil
from dataclasses import replace

import numpy as np

from retain_grpo import PromptMemoryBank, ema_advantages
from retain_grpo.core.kept import KeptResponse, KeptResponses
from retain_grpo.store import checkpoint
from retain_grpo.store.run_folder import CheckpointWriter
from retain_grpo.util.files import write_text

SCORER = {"reward_function": "verl"}


def contents(bank, state, kept):
    """All of a memory that a resumed run depends on, as values that compare."""

    def described(key):
        each = kept[key]
        arrays = (each.prompt_ids, each.response_ids, each.log_probs, each.loss_mask)
        lists = [None if array is None else array.tolist() for array in arrays]
        slip = None if np.isnan(kept.entry(key).slip) else kept.entry(key).slip
        return key, lists, each.step, each.reward, each.pass_rate, each.scored_by or state.scorer, slip

    means = {key: (bank.mean(key), bank.initial_mean(key), bank.visits(key)) for key in bank}
    drawn = kept.draws.draw(len(kept), np.random.default_rng(0), 16)
    return means, state, [described(key) for key in kept], [(key, kept.entry(key).rescues) for key in drawn]


def stored(folder):
    kept = KeptResponses()
    return contents(*checkpoint.load(folder, kept), kept)


class FakeRun:
    """Each step gives `changed` of its `prompts` a new random response. `saved` is what each checkpoint must hold."""

    def __init__(self, folder, keep=None, prompts=40, changed=8, seed=0, resumed=None):
        self.folder, self.keep, self.prompts, self.changed = folder, keep, prompts, changed
        self.rng, self.kept, self.bank, self.step = np.random.default_rng(seed), KeptResponses(), PromptMemoryBank(), 0
        if resumed:
            self.bank, self.step = checkpoint.load(resumed, self.kept)[0], checkpoint.step_of(resumed)
        self.writer = CheckpointWriter(folder, self.kept, keep is not None, resumed)
        self.saved, self.weights, self.seed = {}, [], seed

    def at(self, step):
        return self.folder / f"global_step_{step}"

    def train(self):
        self.step += 1
        for number in self.rng.choice(self.prompts, self.changed if len(self.kept) else self.prompts, replace=False):
            key, ids = f"s|{number}|0", self.rng.integers(0, 200_000, 40)
            scores = -self.rng.random(30) if number % 2 else None
            response = KeptResponse.of(ids[:10], ids[10:], scores, ids[10:] % 3 if number % 3 else None)
            self.kept.keep(key, replace(response, step=self.step, reward=self.rng.random(), pass_rate=0.5))
            self.kept.entry(key).slip = self.rng.random()
            self.kept.entry(key).rescues = int(number + self.step) % 3
            self.kept.draws.record_mean(key, self.kept.entry(key).slip)
            ema_advantages(self.bank, [key], [self.rng.random()])
        self.state = checkpoint.State(sampled=[f"{self.seed}, {self.step}"], scorer=SCORER)
        self.saved[self.step] = contents(self.bank, self.state, self.kept)

    def save(self):
        self.writer.save(self.step, self.bank, self.state, self._save_as_verl)

    def run(self, steps):
        for _ in range(steps):
            self.train()
            self.save()
        return self

    def _save_as_verl(self):
        if self.keep and self.keep > 1:
            self._keep_weights(self.keep - 1)
        write_text(self.at(self.step) / "actor" / "seed", str(self.seed))
        self.weights.append(self.at(self.step) / "actor")
        self._keep_weights(self.keep)
        write_text(self.folder / checkpoint.MARKER_FILE, str(self.step))

    def _keep_weights(self, count):
        while count and len(self.weights) > count:
            shutil.rmtree(self.weights.pop(0))
