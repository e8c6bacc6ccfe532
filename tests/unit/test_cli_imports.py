"""A command's libraries load only when it runs."""

import subprocess
import sys

import pytest

SHOW_IMPORTS = """
import contextlib, io, sys
at_start = set(sys.modules)
from retain_grpo.cli.main import main
with contextlib.suppress(SystemExit), contextlib.redirect_stdout(io.StringIO()):
    main(sys.argv[1:])
print(*set(sys.modules) - at_start)
"""


def modules_loaded_by(*arguments):
    command = [sys.executable, "-c", SHOW_IMPORTS, *arguments]
    return set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())


def test_a_command_is_reached_without_the_other_commands_or_their_libraries():
    modules = modules_loaded_by("demo", "--help")
    assert "retain_grpo.cli.demo" in modules and "retain_grpo.cli.kept" not in modules
    assert modules.isdisjoint({"pydantic", "orjson", "omegaconf", "pebble", "math_verify", "filelock", "pandas"})


@pytest.mark.parametrize("arguments", [["--help"], ["eval", "--help"]])
def test_help_loads_no_heavy_library(arguments):
    modules = modules_loaded_by(*arguments)
    assert "retain_grpo.cli.eval" in modules
    assert modules.isdisjoint({"torch", "verl", "transformers", "pandas", "pyarrow", "math_verify", "pebble"})


def test_importing_the_package_loads_numpy_alone():
    code = "import sys, numpy; at_start = set(sys.modules); import retain_grpo; print(*set(sys.modules) - at_start)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    packages = {name.partition(".")[0] for name in modules}
    assert packages - sys.stdlib_module_names - {"numpy"} == {"retain_grpo"}
