"""The JSON file of results that `retain-grpo eval` writes, and that `compare` and `report` read."""

import hashlib
import json
from pathlib import Path
from typing import Any

from retain_grpo.util.errors import RetainError
from retain_grpo.util.files import check_format, read_json

FORMAT = "retain-grpo-evaluation"
VERSION = 2


def read_evaluation(path: Path) -> dict[str, Any]:
    document = read_json(path)
    check_format(document, FORMAT, VERSION, path)
    try:
        rows = [row for dataset in document["datasets"].values() for row in dataset["per_problem"]]
        whole = all(0 <= row["c"] <= row["n"] > 0 and isinstance(row["id"] + row["problem"], str) for row in rows)
    except (KeyError, TypeError, AttributeError):
        whole = False
    if not whole or not rows or not isinstance(document.get("settings"), dict):
        raise RetainError(f"{path} is damaged: its settings or per_problem counts are missing or impossible.")
    if document.get("sha256") not in (None, checksum(document)):
        raise RetainError(f'{path} does not match its checksum. If you edited it on purpose, set "sha256" to null.')
    return document


def checksum(results: dict[str, Any]) -> str:
    """Over values, not bytes, so that a reformatted copy still opens. Tools such as jq respell 1.0 as 1."""
    values = json.loads(json.dumps([results["settings"], results["datasets"]]), parse_int=float)
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()
