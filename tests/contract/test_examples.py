"""The programs in examples/, as the docs run them."""

import runpy
import sys

import pandas as pd

from support.paths import ROOT

EXAMPLES = ROOT / "examples"


def test_the_plain_pytorch_loop_masters_every_prompt(capsys):
    runpy.run_path(str(EXAMPLES / "plain_pytorch.py"))
    assert capsys.readouterr().out == "32 of 32 prompts mastered\n"


def test_the_multiplication_prompts_have_the_right_answers(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["multiplication.py", str(tmp_path / "runs" / "products.parquet")])
    runpy.run_path(str(EXAMPLES / "multiplication.py"))
    rows = pd.read_parquet(sys.argv[1])
    assert len(rows) == 14 * 14
    for (message,), reward in zip(rows.prompt, rows.reward_model, strict=True):
        first, _, second, _ = message["content"].splitlines()[-1].split()
        assert int(reward["ground_truth"]) == int(first) * int(second)


def test_the_last_number_reward_reads_only_the_last_number_and_all_of_it():
    score = runpy.run_path(str(EXAMPLES / "last_number_reward.py"))["compute_score"]
    for right in ("So 9 - 6 = 1200.", "She has $1,200.00 left", "#### 1200", "2400/2"):
        assert score(right, "1200") == 1
    for wrong in ("1200 + 1 = 1201", "It is -1200", "1200.5", "11200", "13/1200", "0/0", "No idea"):
        assert score(wrong, "1200") == 0
