"""How good the baseline is, by running the core on simulated prompts whose true pass rate is known."""

from typing import Any

import numpy as np

from benchmarks.common.stamps import fingerprint_of
from retain_grpo.core.bank import PromptMemoryBank, is_mastered
from retain_grpo.core.groups import update_bank
from retain_grpo.core.rewards import Rewards
from retain_grpo.util.table import Table

BENCHMARK = "baseline"
_N = 8
_PROMPTS = 20_000
_VISITS = 50


def _simulate(rates: np.ndarray, prompts: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`rates` is the true pass rate at each visit. Returns means after the second and last, and the last rewards."""
    rng = np.random.default_rng(0)
    bank = PromptMemoryBank(_N)
    keys = np.repeat(np.arange(prompts), _N).tolist()
    means = []
    for rate in rates:
        rewards = (rng.random((prompts, _N)) < rate).astype(float)
        means.append(update_bank(bank, Rewards.of(keys, rewards.ravel())).after.mean)
    return means[1], means[-1], rewards


def run_baseline(prompts: int = _PROMPTS) -> dict[str, Any]:
    rows = []
    for rate in (0.1, 0.3, 0.5, 0.7, 0.8, 0.85):
        early, late, rewards = _simulate(np.full(_VISITS, rate), prompts)
        variance = rate * (1 - rate)
        advantages = rewards - late[:, None]
        # An unbiased estimator has E[A (r - p)] = p (1 - p). The group mean shrinks that by (n - 1) / n.
        scale = (advantages * (rewards - rate)).mean() / variance
        rows.append(
            {
                "rate": rate,
                "error_ratio_early": variance / _N / np.mean((early - rate) ** 2),
                "error_ratio_late": variance / _N / np.mean((late - rate) ** 2),
                "bias": late.mean() - rate,
                "gradient_scale": scale,
                "noise_ratio": (advantages**2).mean() / scale**2 / (variance * _N / (_N - 1)),
                "false_mastery_first": rate**_N,
                "false_mastery_late": is_mastered(late, _N).mean(),
            }
        )
    rising = np.linspace(0.2, 0.8, 31)
    lag = rising[-1] - _simulate(rising, prompts)[1].mean()
    return {"steady": rows, "lag_when_rising_2_points_a_visit": lag}


def fingerprint() -> float:
    """Of the same figures on a few prompts."""
    return fingerprint_of([list(row.values()) for row in run_baseline(prompts=50)["steady"]])


def baseline_table(results: dict[str, Any]) -> Table:
    columns = {
        "Pass rate": "{rate:.2f}",
        "Error cut, visit 2": "{error_ratio_early:.1f}×",
        "Visit 50": "{error_ratio_late:.1f}×",
        "Bias": "{bias:+.3f}",
        "Gradient scale": "{gradient_scale:.2f}",
        "Noise ratio": "{noise_ratio:.2f}",
        "False mastery, visit 1": "{false_mastery_first:.1%}",
        "At visit 50": "{false_mastery_late:.1%}",
    }
    return Table(list(columns), [[cell.format(**row) for cell in columns.values()] for row in results["steady"]])
