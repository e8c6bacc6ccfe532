"""Which edits to a reward file are changes, and which function `kept regrade` takes."""

from dataclasses import replace

import numpy as np
import pytest

from retain_grpo import PromptMemoryBank
from retain_grpo.core.kept import KeptResponse, KeptResponses
from retain_grpo.data.keys import identify
from retain_grpo.store import checkpoint
from retain_grpo.store.provenance import describe_function
from retain_grpo.store.scorer import changes, describe_files
from support.scripted import row, write_rows

SOURCE = """def judge(solution_str, ground_truth, bonus=0, **_):
    return {"score": 0.5 * (solution_str == ground_truth) + bonus, "acc": False}
"""
# verl's own scorer for this source wants "#### 4", and so calls each of these answers wrong.
ROWS = [row(f"q{number}", "4", "openai/gsm8k", index=number) for number in range(4)]
KEYS = [identify(each).key for each in ROWS]


def scorer_of(path, source, name="judge", suffix=""):
    path.write_bytes(source.encode())
    described = {"reward_function": describe_function(str(path), name) + suffix, **describe_files(str(path))}
    return described | {"success_key": None, "success_threshold": 0.5, "reward_range": None}


@pytest.mark.parametrize(
    ("edited", "is_a_change"),
    [
        (f"# coding: utf-8\n# Größe\n\n{SOURCE}\n", False),
        ("\ufeff" + SOURCE.replace("\n", "\r\n").replace('"', "'").replace("    ", "\t"), False),
        ('"""Rewards."""\n' + SOURCE.replace(":\n", ':\n    """Half a point."""\n'), False),
        (SOURCE.replace("0.5", "0.6"), True),
        (SOURCE.replace('"acc"', '"# acc"'), True),
        (f"{SOURCE}judge = print\n", True),
        (f"{SOURCE}(", True),
    ],
)
def test_only_an_edit_to_the_code_is_a_change(tmp_path, edited, is_a_change):
    before = scorer_of(tmp_path / "reward.py", SOURCE)
    assert bool(changes(before, scorer_of(tmp_path / "renamed.py", edited))) == is_a_change


@pytest.mark.parametrize("reader", ['"""{}"""\nPROMPT = __doc__\n', 'class Verdict:\n    """{}"""\n'])
def test_a_docstring_that_a_judge_may_read_is_code(tmp_path, reader):
    strict, kind = (scorer_of(tmp_path / "reward.py", reader.format(word) + SOURCE) for word in ("Strict", "Kind"))
    assert changes(strict, kind)


@pytest.mark.parametrize("other", [{"name": "compute_score"}, {"suffix": ", arguments 0123456789ab"}])
def test_the_same_code_with_another_function_or_arguments_is_a_change(tmp_path, other):
    assert changes(scorer_of(tmp_path / "reward.py", SOURCE), scorer_of(tmp_path / "reward.py", SOURCE, **other))


@pytest.fixture
def regrade(cli, tmp_path, tiny, tiny_model, no_workers):
    """Regrades a checkpoint with four right responses. Returns the status, all that was said, and the keys left."""

    def run(scorer, *flags, **of_the_last):
        kept = KeptResponses()
        response = KeptResponse.of([3, 4], tiny.tokenizer.encode("4", add_special_tokens=False))
        for key in KEYS:
            kept.keep(key, replace(response, **of_the_last) if key == KEYS[-1] else response)
        folder = tmp_path / "run" / "global_step_1"
        state = checkpoint.State(tokenizer_path=str(tiny_model), scorer=scorer)
        checkpoint.save(folder, PromptMemoryBank(), state, kept)
        data = write_rows(tmp_path / "data.parquet", ROWS)
        status, output, error = cli("kept", folder, "regrade", "--train_file", data, *flags)
        return status, output + error, list(checkpoint.read(folder).kept)

    return run


def test_regrade_uses_the_runs_own_function_and_rule(regrade, tmp_path):
    scorer = scorer_of(tmp_path / "reward.py", SOURCE)
    status, said, left = regrade(scorer)
    assert (status, left) == (0, KEYS) and f"Grading with {tmp_path / 'reward.py'}.\n4 still succeed" in said
    assert "another reward" not in said
    assert regrade(scorer, "--success_threshold", 0.75)[2] == []
    assert regrade(scorer, "--grader", "verl")[2] == []
    assert "Grading with verl.\n" in regrade({"reward_function": "verl, manager dapo, arguments 0123456789ab"})[1]


@pytest.mark.parametrize(
    ("recorded", "message"),
    [
        ({"reward_function_path": None}, "does not say where"),
        ({"reward_function_path": "/gone/reward.py"}, "no longer at /gone/reward.py"),
        ({"reward_manager": "manager.py:Mine (source 0123456789ab)"}, "cannot be repeated"),
        ({"reward_function": "reward.py:judge (source 0123456789ab), reward model org/judge"}, "cannot be repeated"),
    ],
)
def test_regrade_does_not_guess_a_function(regrade, tmp_path, recorded, message):
    scorer = scorer_of(tmp_path / "reward.py", SOURCE) | recorded
    status, said, left = regrade(scorer)
    assert (status, left) == (2, KEYS) and message in said and "--reward_fn" in said
    assert "4 still succeed" in regrade(scorer, "--reward_fn", tmp_path / "reward.py")[1]


def test_regrade_asks_for_the_runs_arguments(regrade, tmp_path):
    scorer = scorer_of(tmp_path / "reward.py", SOURCE, suffix=", arguments 0123456789ab") | {"success_threshold": 1.5}
    status, said, left = regrade(scorer)
    assert (status, left) == (2, KEYS) and "--reward_kwargs" in said
    assert "4 still succeed" in regrade(scorer, "--reward_kwargs", '{"bonus": 1}')[1]


@pytest.mark.parametrize("last", [{"scored_by": {"reward_function": "verl"}}, {"loss_mask": np.array([False])}])
def test_the_runs_own_function_does_not_judge_an_earlier_stage_or_tools(regrade, tmp_path, last):
    scorer = scorer_of(tmp_path / "reward.py", SOURCE.replace("==", "!="))
    _, said, left = regrade(scorer, **last)
    assert left == KEYS[-1:] and "1 stay, since they hold tool output or another function" in said
    assert regrade(scorer, "--reward_fn", tmp_path / "reward.py", **last)[2] == []
