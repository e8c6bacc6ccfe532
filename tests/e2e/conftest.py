import os

import pytest

from retain_grpo.cpu.launch import QuickLauncher
from support.cluster import ClusterLauncher
from support.paths import ROOT, TESTS
from support.runs import Run
from support.scripted import write_prompts

LONGEST_FILES = [
    "test_demo",
    "test_tutorial",
    "test_trainers",
    "test_estimators",
    "test_watching",
    "test_restarts",
    "test_skipping",
]


def pytest_collection_modifyitems(items):
    """Start with the longest files, so that two workers end together. A run of other folders keeps its order."""
    if all(item.path.parent.name == "e2e" for item in items):
        rank = {name: place for place, name in enumerate(LONGEST_FILES)}
        items.sort(key=lambda item: rank.get(item.path.stem, len(rank)))


@pytest.fixture(scope="session")
def launcher():
    # Whichever verl this process has, so that `make test-compat` can put another release first.
    folders = [ROOT / "src", TESTS, *filter(None, [os.environ.get("PYTHONPATH")])]
    with QuickLauncher.started(PYTHONPATH=os.pathsep.join(map(str, folders))) as started:
        yield started


@pytest.fixture(scope="session")
def one_node(launcher):
    with ClusterLauncher.started(launcher, nodes=1, slots=4) as started:
        yield started


@pytest.fixture(scope="session")
def new_run(one_node, tiny, tiny_model, ending_model, tmp_path_factory):
    def make(truths, *overrides, ending=False):
        """With `ending`, responses end before the length limit, and so can be kept."""
        folder = tmp_path_factory.mktemp("run")
        data = write_prompts(folder / "prompts.parquet", truths)
        if ending:
            overrides = ("data.max_response_length=24", *overrides)
        model = ending_model if ending else tiny_model
        return Run(one_node, model, tiny.tokenizer, data, folder / "unbroken", overrides)

    return make
