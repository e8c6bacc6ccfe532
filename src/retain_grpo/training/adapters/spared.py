"""Runs the V1 trainer's forward passes on only the rows that will be trained on.

Those passes come before the estimator, so they go by a guess from the rewards. A row that was guessed wrong is made up
for before the update, while the weights are still the same.
"""

from collections.abc import Callable
from itertools import compress

import numpy as np
from transfer_queue import KVBatchMeta
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_corr_metrics_from_logprobs

from retain_grpo.training.adapters import queue
from retain_grpo.training.step.micro_batches import Cut, real_rows_to_score
from retain_grpo.training.step.protocol import Metrics
from retain_grpo.util.types import Bools

ForwardPass = Callable[[KVBatchMeta, Metrics], KVBatchMeta]


class SparedRows:
    """The forward passes of one update, over only the `needed` rows of `batch`. Masks are (rows,).

    The adapter calls `run` for each pass, `correct` after the estimator, and `catch_up` before the update.
    """

    def __init__(self, batch: KVBatchMeta, needed: Bools, cut: Cut) -> None:
        self._batch = batch
        self._cut = cut
        self._tokens = queue.tokens_of(batch)
        self._scored = real_rows_to_score(needed, self._tokens, cut)
        self._spared = ~np.isin(np.arange(len(batch)), self._scored)
        self._passes: list[ForwardPass] = []

    def run(self, forward: ForwardPass, field: str, metrics: Metrics) -> None:
        """Run one of verl's passes. Spared rows get zeros in its `field`, since verl reads a field from all or none."""
        forward(self._part(self._scored), metrics)
        spared = dict(compress(queue.tags_of(self._batch).items(), self._spared))
        queue.fill(spared, field, 0.0)
        self._passes.append(forward)

    def correct(self, metrics: Metrics) -> None:
        """Compute verl's `rollout_corr/` metrics again over the scored rows, since verl's own counted the zeros."""
        if any(name.startswith("rollout_corr/") for name in metrics):
            fields = ("old_log_probs", "rollout_log_probs", "response_mask")
            data = queue.read(self._part(self._scored).keys, *fields).to_padded_tensor()
            metrics.update(compute_rollout_corr_metrics_from_logprobs(*(data[name] for name in fields)))

    def catch_up(self, trained: Bools) -> None:
        """Score the spared rows that got an advantage after all."""
        late = trained & self._spared
        if late.any():
            for forward in self._passes:
                forward(self._part(real_rows_to_score(late, self._tokens, self._cut)), {})

    def _part(self, rows: list[int]) -> KVBatchMeta:
        tags = {self._batch.keys[row]: self._batch.tags[row] for row in rows}
        return queue.batch_of(tags, dict(self._batch.extra_info))
