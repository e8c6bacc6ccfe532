"""A result records the code that measured it, and is refused once that code computes something else."""

from dataclasses import replace

import pytest

from benchmarks.common import probe
from benchmarks.common.methods import parse_methods
from benchmarks.common.stamps import bears, stamp
from benchmarks.retention import run as retention
from benchmarks.retention.catalogue import TASKS, methods
from benchmarks.stale import records_of, stale_records
from benchmarks.tasks.chain import Chain
from retain_grpo.util.files import read_json
from support.paths import ROOT

RESULTS = ROOT / "benchmarks/results"


@pytest.mark.parametrize("name", sorted(path.name for path in RESULTS.iterdir()))
def test_todays_code_computes_what_measured_each_committed_result(name):
    stale = stale_records(read_json(RESULTS / name))
    measured_by = {(each.get("method"), each.get("commit")) for each in stale}
    assert not measured_by, f"measure these of {name} again, with its command in benchmarks/run_all.sh"


@pytest.mark.parametrize(
    "name",
    ["kl_chain", "stages_chain", "transcripts", "training_chain", "speed_storage", "report", "gradients", "record"],
)
def test_one_record_of_other_code_or_with_no_stamp_is_found_among_the_others(name):
    results = read_json(RESULTS / f"{name}.json")
    last = records_of(results)[-1]
    last["fingerprint"] += 1e-4
    assert stale_records(results) == [last]
    del last["fingerprint"]
    assert stale_records(results) == [last]


@pytest.mark.parametrize("change", [{"method": "gone"}, {"settings": {"gone": 1}}])
def test_a_run_of_a_method_or_setting_that_is_gone_is_stale(change):
    run = read_json(RESULTS / "kl_chain.json")["runs"][0]
    assert retention.is_current(run) and not retention.is_current(run | change)


@pytest.fixture
def uncached(monkeypatch):
    """So that a changed rule is run, and no later test sees its fingerprint."""
    for name in ("_fingerprint_of_task", "_fingerprints_of_method"):
        monkeypatch.setattr(retention, name, getattr(retention, name).__wrapped__)


@pytest.mark.parametrize(
    ("rule", "value", "stale"),
    [
        ("retain_grpo.core.thinning._GOLDEN_SPACING", 0.3, {"retain_grpo"}),
        ("benchmarks.common.estimators._EPSILON", 1e-3, {"grpo"}),
        ("benchmarks.common.trainer.UPDATE_COST", 0.38, {"grpo", "retain_grpo"}),
        ("benchmarks.retention.run.MASTERED_AT", 0.7, {"grpo", "retain_grpo"}),
    ],
)
def test_a_changed_rule_makes_stale_the_runs_that_use_it_and_no_others(uncached, monkeypatch, rule, value, stale):
    runs = {run["method"]: run for run in read_json(RESULTS / "pairs_chain.json")["runs"]}
    monkeypatch.setattr(rule, value)
    assert {name for name, run in runs.items() if not retention.is_current(run)} == stale


def test_a_changed_task_makes_its_runs_stale(uncached, monkeypatch):
    monkeypatch.setitem(TASKS, "chain", replace(TASKS["chain"], problems=Chain(parity=0)))
    assert not retention.is_current(read_json(RESULTS / "kl_chain.json")["runs"][0])


@pytest.mark.parametrize("method", parse_methods(["spo", "anchor_heavy"], methods()), ids=lambda method: method.name)
def test_a_difference_in_the_last_bits_leaves_even_the_least_stable_methods_current(monkeypatch, method):
    record = stamp(probe.fingerprint_of_run(probe.probe(method)))
    monkeypatch.setattr(probe, "_RATE", probe._RATE * (1 + 1e-12))
    assert bears(record, probe.fingerprint_of_run(probe.probe(method)))
