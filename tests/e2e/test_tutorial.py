"""docs/tutorial.md, run as it is written."""

import os
import re
import sys
from pathlib import Path

import pytest

from support.paths import ROOT
from support.runs import output_of

pytestmark = pytest.mark.slow

# A pass rate near 95% comes from 256 samples, so its change has a standard error of 2 points. This is twice that.
SAMPLING_NOISE = 4


def test_the_advice_on_a_stock_run_saves_four_fifths_of_what_it_forgot_on_held_out_prompts(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    blocks = re.findall(r"```bash\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(encoding="utf-8"), re.DOTALL)
    script = "set -e\n" + "echo NEXT BLOCK\n".join(blocks)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    said = output_of(["bash", "-c", script], {"PATH": path}, tmp_path, time_limit=1800)
    _, _, report, protected, compared = said.split("NEXT BLOCK")

    assert re.search(r"^stock: 'sums' fell from", report, re.MULTILINE)
    assert "algorithm.protect_files=FILE" in report and "algorithm.skip_zero_advantage=auto" in report
    assert "Replay added" in protected and "Skipping left" in protected
    stock = re.search(r"'sums' fell from (\d+)% to (\d+)% in validation", report)
    kept = re.search(r"'sums' .*: 64 other prompts of that source, in validation, went from (\d+)% to (\d+)%", compared)
    stock_loss, protected_loss = (int(rates[1]) - int(rates[2]) for rates in (stock, kept))
    assert int(kept[1]) >= 85 and stock_loss >= 20
    assert protected_loss <= stock_loss / 5 + SAMPLING_NOISE
    assert compared.count("sums|") == 3
