"""Which edits to a reward file are changes."""

import pytest

from retain_grpo.store.provenance import describe_function
from retain_grpo.store.scorer import changes, describe_files

SOURCE = """def judge(solution_str, ground_truth, bonus=0, **_):
    return {"score": 0.5 * (solution_str == ground_truth) + bonus, "acc": False}
"""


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


def test_the_path_that_earlier_releases_recorded_is_no_change(tmp_path):
    scorer = scorer_of(tmp_path / "reward.py", SOURCE)
    assert changes(scorer | {"reward_function_path": "/moved/reward.py"}, scorer) == []
