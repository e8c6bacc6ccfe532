"""Runs `eval --generations` for a test."""

import json

from support.paths import INPUTS


def grade_saved(cli, tmp_path, source, *flags):
    """Takes an input's name, a path or rows. Returns each problem's right responses, or None; and the output."""
    path = INPUTS / source if isinstance(source, str) else source
    if isinstance(source, list):
        path = tmp_path / "rows.jsonl"
        path.write_text("\n".join(map(json.dumps, source)))
    status, output, error = cli(
        "eval", "--generations", path, "--output", tmp_path / "graded.json", "--overwrite", *flags
    )
    if status == 2:
        return None, error
    (dataset,) = json.loads((tmp_path / "graded.json").read_text())["datasets"].values()
    return [problem["c"] for problem in dataset["per_problem"]], output + error
