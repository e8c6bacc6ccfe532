"""A `MemoryRun` over verl's real dataset, loader and config. Rewards come from the test, in place of a model."""

from itertools import chain, islice, repeat

import numpy as np
from torchdata.stateful_dataloader import StatefulDataLoader
from verl.trainer.ppo.utils import create_rl_dataset, create_rl_sampler
from verl.utils.dataset.rl_dataset import collate_fn

from retain_grpo.core.kept import KeptResponse
from retain_grpo.data.keys import identify
from retain_grpo.data.prompts import KEY_COLUMN
from retain_grpo.training.config.checks import checked_options
from retain_grpo.training.run import MemoryRun
from retain_grpo.training.step.rollouts import Rollouts
from support.scripted import row
from support.settings import ANCHORED_GRPO, REVIEW_AND_REPLAY

N = 4
END = 1  # the tiny tokenizer's end token
GRPO = "algorithm.adv_estimator=grpo algorithm.pre_init_memory_bank=false"
OLD = [row(f"old{number}", str(right), "old", index=number) for number, right in enumerate([4, 1, 0])]
ANCHORS = " ".join(ANCHORED_GRPO)
REPLAY = " ".join(REVIEW_AND_REPLAY)


def rollouts_of(keys, rewards, info=None, response=(5, END)):
    def fetch(rows):
        return [KeptResponse.of([3, 4], response) for _ in rows]

    return Rollouts(keys, np.array(rewards, dtype=float), info or [{}] * len(keys), fetch)


def scored(rows, samples=N):
    """A row's ground truth is how many of its rollouts are right."""
    rewards = [sample < int(each["reward_model"]["ground_truth"]) for each in rows for sample in range(samples)]
    return rollouts_of([each[KEY_COLUMN] for each in rows for _ in range(samples)], rewards)


class Launch:
    def __init__(self, config, tokenizer):
        self.dataset = create_rl_dataset(config.data.train_files, config.data, tokenizer, None)
        data, validation = config.data, None
        if config.trainer.test_freq > 0:
            validation = create_rl_dataset(data.val_files, data, tokenizer, None, max_samples=data.val_max_samples)
        self.run = MemoryRun(config, checked_options(config, v1=True), self.dataset, tokenizer, None, validation)
        stock = StatefulDataLoader(
            self.dataset, config.data.train_batch_size, sampler=create_rl_sampler(config.data, self.dataset),
            num_workers=config.data.dataloader_num_workers, collate_fn=collate_fn, drop_last=True,
        )  # fmt: skip
        self.batches = chain.from_iterable(repeat(self.run.loader_for(stock)))
        self.bank, self.config, self.pre_initialised, self.step = self.run.memory.bank, config, [], 0

    def begin(self, step=0):
        self.step = step
        self.run.begin(step, self._generate)
        return self

    def _generate(self, chunks, samples):
        for rows in chunks:
            self.pre_initialised.extend(rows)
            yield scored(rows, samples)

    def train(self, steps):
        drawn = []
        for batch in islice(self.batches, steps):
            self.step += 1
            rows = [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]
            drawn.append([each["raw_prompt"][0]["content"] for each in rows])
            self.run.observe(self.step, scored(rows, self.config.actor_rollout_ref.rollout.n), len(rows))
            self.run.save(self.step, lambda: None)
        return drawn

    def observe(self, rows, rewards, **details):
        """The rewards are dealt to the rows in equal groups. Returns the metrics."""
        keys = [identify(each).key for each in rows for _ in range(len(rewards) // len(rows))]
        self.step += 1
        self.observed = self.run.observe(self.step, rollouts_of(keys, rewards, **details), len(rows))
        return self.run.reporter.metrics()

    @property
    def advantages(self):
        return self.observed.terms.advantages()

    @property
    def means(self):
        return sorted(map(self.bank.mean, self.bank))


def numbered(count):
    return [row(f"q{number}", str(number % (N + 1)), index=number) for number in range(count)]
