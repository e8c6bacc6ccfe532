"""The JSON file of results that `retain-grpo eval` writes, and that `compare` and `report` read."""

import hashlib
import json
from pathlib import Path
from typing import Any

from retain_grpo.store.provenance import digest
from retain_grpo.util.errors import RetainError
from retain_grpo.util.files import check_format, read_json

FORMAT = "retain-grpo-evaluation"
VERSION = 3


def read_evaluation(path: Path) -> dict[str, Any]:
    """An evaluation file of any version, or the results of MemPO's pass@k script in the same shape."""
    document = read_json(path)
    if isinstance(document, dict) and "format" not in document and "k_values" in document:
        document = _from_mempo(document, path)
    check_format(document, FORMAT, VERSION, path)
    try:
        rows = [row for dataset in document["datasets"].values() for row in dataset["per_problem"]]
        whole = all(map(_is_possible, rows))
    except (KeyError, TypeError, AttributeError):
        whole = False
    if not whole or not rows or not isinstance(document.get("settings"), dict):
        raise RetainError(f"{path} is damaged: its settings or per_problem counts are missing or impossible.")
    if document.get("sha256") not in (None, checksum(document)):
        raise RetainError(f'{path} does not match its checksum. If you edited it on purpose, set "sha256" to null.')
    return document


def _is_possible(row: dict[str, Any]) -> bool:
    counts_fit = 0 <= row["c"] <= row["c"] + (row.get("truncated") or 0) <= row["n"] > 0
    return counts_fit and isinstance(row["id"] + row["problem"], str)


def _from_mempo(results: dict[str, Any], path: Path) -> dict[str, Any]:
    """Problems pair up by text and gold answer, as ours do. Rows that repeat a problem are pooled."""
    datasets = {}
    try:
        for name, dataset in results["datasets"].items():
            rows: dict[str, dict[str, Any]] = {}
            for row in dataset["per_problem"]:
                id_ = digest([row["problem"], row["ground_truth"]], 8)
                pooled = rows.setdefault(id_, {"id": id_, "problem": row["problem"], "n": 0, "c": 0})
                pooled["n"] += row["n"]
                pooled["c"] += row["c"]
            datasets[name] = {"per_problem": list(rows.values())}
        settings = {"k": list(map(int, results["k_values"])), "temperature": results.get("temperature")}
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise RetainError(f"{path} is not whole, as results of MemPO's pass@k script: {error!r}.") from None
    return {"format": FORMAT, "version": 1, "settings": settings | {"grader": "MemPO's"}, "datasets": datasets}


def checksum(results: dict[str, Any]) -> str:
    """Over values, not bytes, so that a reformatted copy still opens. Tools such as jq respell 1.0 as 1."""
    values = json.loads(json.dumps([results["settings"], results["datasets"]]), parse_int=float)
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()
