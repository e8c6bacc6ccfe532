import json
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

from support.in_process import InProcess

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # or `datasets` reports each local file it loads to its makers
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def tiny():
    from retain_grpo.demo.tiny_model import TinyModel

    return TinyModel(seed=0)


@pytest.fixture(scope="session")
def tiny_model(tiny, tmp_path_factory):
    """A folder with an untrained model, whose responses are close to random characters."""
    folder = tmp_path_factory.mktemp("tiny") / "model"
    tiny.save(folder)
    return folder


@pytest.fixture(scope="session")
def ending_model(tiny_model, tmp_path_factory):
    """The same model, but every other character also ends a response. So lengths vary, and few reach a limit."""
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("ending") / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(1, 103, 2))}))
    return folder


@pytest.fixture(scope="session")
def public_data():
    """Public benchmark files, which are not ours to ship."""
    folder = os.environ.get("RETAIN_GRPO_TEST_DATA")
    if not folder:
        pytest.skip("set RETAIN_GRPO_TEST_DATA to a folder with the public data")
    return Path(folder)


@pytest.fixture
def entry_point():
    """The `main` that `cli` runs: that of `retain-grpo`, unless a folder's conftest names another."""
    from retain_grpo.cli.main import main

    return main


@pytest.fixture
def cli(capsys, entry_point):
    """Runs the command in this process, and returns (status, stdout, stderr)."""

    def run(*arguments):
        capsys.readouterr()
        return entry_point(list(map(str, arguments))), *capsys.readouterr()

    return run


@pytest.fixture
def report(cli, tmp_path, monkeypatch):
    """Runs `retain-grpo report`, which writes report.html in `tmp_path`, and returns the figures of each run."""
    # The 5 MB of plotly.js would take most of the time, and only a browser needs them.
    monkeypatch.setattr("retain_grpo.report.page.library_script", lambda: "")

    def run(*arguments):
        status, output, error = cli("report", *arguments, "--json", "--output", tmp_path / "report.html")
        assert status == 0, error
        return json.loads(output)["runs"]

    return run


@pytest.fixture
def caplog(caplog, monkeypatch):
    """pytest's own, which also hears our logger. That one does not propagate."""
    from retain_grpo.util.log import logger

    monkeypatch.setattr(logger, "propagate", True)
    return caplog


@pytest.fixture
def no_workers(monkeypatch):
    """Grading happens in this process."""
    monkeypatch.setattr("retain_grpo.grading.workers.ProcessPool", InProcess)
