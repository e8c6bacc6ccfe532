"""What only the `cpu` extra installs."""

import subprocess
import sys

WITHOUT_THEM = """
import pkgutil, sys
from importlib import import_module

sys.modules.update(psutil=None, matplotlib=None)
for package in ("report", "inspection", "grading", "store"):
    for module in pkgutil.iter_modules(import_module(f"retain_grpo.{package}").__path__):
        import_module(f"retain_grpo.{package}.{module.name}")
from retain_grpo.cli.main import main

sys.exit(main(sys.argv[1:]))
"""


def test_only_the_demo_needs_psutil_and_matplotlib_and_it_says_so_before_it_starts(tmp_path):
    command = [sys.executable, "-c", WITHOUT_THEM, "demo", "--output", tmp_path / "demo"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2, result.stderr
    assert "The demo needs psutil, matplotlib, which this package's `cpu` extra installs." in result.stderr
    assert not (tmp_path / "demo").exists()
