"""docs/tutorial.md, run as it is written."""

import os
import re
import sys
from pathlib import Path

import pytest

from support.paths import ROOT
from support.runs import output_of

pytestmark = pytest.mark.slow


def test_the_advice_on_a_stock_run_saves_most_of_what_it_forgot(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    blocks = re.findall(r"```bash\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(encoding="utf-8"), re.DOTALL)
    script = "set -e\n" + "echo NEXT BLOCK\n".join(blocks)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    said = output_of(["bash", "-c", script], {"PATH": path}, tmp_path, time_limit=1800)
    _, _, report, protected, compared = said.split("NEXT BLOCK")

    assert "pass rate of 'sums' in validation fell" in report
    assert "algorithm.protect_files=FILE" in report and "algorithm.skip_zero_advantage=auto" in report
    assert "Replay added" in protected and "Skipping left" in protected
    stock = re.search(r"'sums' in validation fell from (\d+)% to (\d+)%", report)
    kept = re.search(r"The protected prompts of 'sums' .* went from (\d+)% to (\d+)%", compared)
    assert int(kept[1]) - int(kept[2]) < int(stock[1]) - int(stock[2]) - 15
    assert compared.count("sums|") == 3
