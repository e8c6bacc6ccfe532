"""Benchmark results as tables. The terminal, the docs and the paper all show these."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from retain_grpo.util.intervals import margin_of_error
from retain_grpo.util.table import Table

Run = dict[str, Any]


def points(differences: Sequence[float]) -> str:
    """A mean difference in percentage points, with the half-width of its 95% interval."""
    margin = margin_of_error(differences)
    return f"{100 * np.mean(differences):+.1f}" + ("" if margin is None else f" ± {100 * margin:.1f}")


def speed_table(results: dict[str, Any], with_targets: bool = True) -> Table:
    """A target is the highest ratio that we aim for."""

    def amount(value: float, unit: str) -> str:
        return f"{value:,.0f} {unit}" if value >= 10 else f"{value:.1f} {unit}"

    def verdict(row: dict[str, Any]) -> str:
        if abs(row["ratio"] - row["target"]) < row["noise"]:
            return "within noise"
        return "yes" if row["ratio"] <= row["target"] else "NO"

    rows = [
        [
            row["what"],
            amount(row["ours"], row["unit"]),
            f"{row['peer_name']}: {amount(row['peer'], row['unit'])}",
            f"{row['ratio']:.3f}" + (f" ± {row['noise']:.3f}" if row["noise"] else ""),
            *([f"{row['target']:.2f}", verdict(row)] if with_targets else []),
        ]
        for row in results["measurements"]
    ]
    return Table(["Measurement", "Ours", "Peer", "Ratio", *(["Target", "Met"] if with_targets else [])], rows)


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
