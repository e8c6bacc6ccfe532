"""What the synthetic tasks have in common: a small policy, pretrained for each seed."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from benchmarks.common.problems import Split
from benchmarks.common.transformer import Transformer
from retain_grpo import __version__
from retain_grpo.util.errors import RetainError
from retain_grpo.util.files import atomic_writer
from retain_grpo.util.types import Ints

# Row d holds the chances of the digit after d in free text. Uneven rows give that text a style, and some entropy.
_NEXT_DIGIT = np.random.default_rng(0).dirichlet(np.full(10, 0.3), size=10)


class SyntheticTask(ABC):
    """A family of problems, with the way to pretrain a policy that half solves them."""

    @property
    @abstractmethod
    def policy_name(self) -> str:
        """Tasks with one such name start from the same policy."""

    @abstractmethod
    def split(self, seed: int, training: int, held_out: int) -> Split:
        """So many distinct problems to train on, and to hold out."""

    @abstractmethod
    def untrained_policy(self) -> Transformer: ...

    @abstractmethod
    def pretrain(self, policy: Transformer, seed: int) -> None:
        """Train `policy` in place, on its device."""

    def policy(self, seed: int, device: str, folder: Path) -> Transformer:
        """The pretrained policy of this seed. It is kept in `folder`, and read from there if it is there already."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            policy = self.untrained_policy().to(device)
        keep_weights(policy, folder / self.policy_file(seed), lambda: self.pretrain(policy, seed))
        return policy

    def policy_file(self, seed: int) -> str:
        return f"{self.policy_name}-{seed}-{__version__}.pt"


def keep_weights(policy: torch.nn.Module, path: Path, train: Callable[[], None]) -> None:
    """Give `policy` the trainable weights that `path` holds. If there is no such file, `train` it, and write one."""
    names = {name for name, weight in policy.named_parameters() if weight.requires_grad}
    if not path.exists():
        train()
        with atomic_writer(path) as stream:
            torch.save({name: policy.get_parameter(name).detach().cpu() for name in names}, stream)
    try:
        weights = torch.load(path, weights_only=True)
        policy.load_state_dict({name: weights[name] for name in names}, strict=False)
    except Exception as error:  # torch has no one class for a damaged file
        raise RetainError(f"{path} is not a policy of this benchmark. Delete it to train it again.") from error


def free_text(rows: int, length: int, rng: np.random.Generator) -> Ints:
    """What pretraining shows in the places that no reward reads: walks of a Markov chain, (rows, length)."""
    digits = np.empty((rows, length), dtype=np.int64)
    bounds = _NEXT_DIGIT[:, :-1].cumsum(axis=1)
    current = np.full((rows, 9), 0.1).cumsum(axis=1)
    for place in range(length):
        digits[:, place] = (current <= rng.random((rows, 1))).sum(axis=1)
        current = bounds[digits[:, place]]
    return digits
