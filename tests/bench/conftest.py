import pytest

from benchmarks.cli import main
from benchmarks.retention.run import Retention
from benchmarks.tasks import arithmetic, chain, path


@pytest.fixture(scope="session")
def policies(tmp_path_factory):
    """A folder for pretrained policies. Pretraining is cut short, which leaves enough successes to test with."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arithmetic, "_STARTING_PASS_RATE", 0.15)
        patch.setattr(chain, "_PRETRAINING_BATCHES", 60)
        patch.setattr(path, "_PRETRAINING_BATCHES", 400)
        yield tmp_path_factory.mktemp("policies")


@pytest.fixture
def entry_point():
    """Here `cli` runs `python -m benchmarks`."""
    return main


@pytest.fixture
def trainer_on(policies):
    return lambda task, lr=0.0, epochs=40, n=8: Retention(task, epochs).trainer(policies, 0, lr, n)
