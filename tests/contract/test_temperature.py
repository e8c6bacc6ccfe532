"""Protection through a change of `rollout.temperature`."""

import logging
import math
import shutil
from dataclasses import dataclass, field, replace

import numpy as np
import pytest

from retain_grpo.data.keys import identify
from retain_grpo.store import checkpoint, edits, state_file
from retain_grpo.training.step.actor_batch import BatchShape
from retain_grpo.training.step.micro_batches import Cut
from retain_grpo.training.step.protocol import RowSummary
from support.launches import GRPO, N
from support.scripted import row, write_rows

ROWS = [row(f"q{number}", "4", index=number) for number in range(2)]
FIRST, SECOND, THIRD = (row(name, "4", name, index=0) for name in ("first", "second", "third"))


def probability(logit, temperature):
    """Of a token whose one rival has a logit of 0."""
    return 1 / (1 + math.exp(-logit / temperature))


@dataclass(frozen=True)
class TwoTokenActor:
    """Gives every token one logit. `passes` has the temperature and the rows of each forward pass."""

    logit: float
    temperature: float
    passes: list = field(default_factory=list)
    shape = BatchShape(mini_batch=2 * N, update=Cut(ranks=1), scoring=Cut(ranks=1))

    def summary(self):
        lengths = np.full(2 * N, 20)
        return RowSummary.of(lengths > 0, lengths + 2, lengths, np.zeros(160), lengths.cumsum() - lengths)

    def at(self, temperature):
        return replace(self, temperature=temperature)

    def score(self, rows):
        self.passes.append((self.temperature, len(rows)))
        return [np.full(len(each.response_mask), math.log(probability(self.logit, self.temperature))) for each in rows]


def step(run, logit=2.0, rewards=(0,) * 2 * N):
    """A step and a save. Returns the replayed rows by the source of their prompts, and the actor's passes."""
    run.observe(ROWS, rewards)
    actor = TwoTokenActor(logit, run.config.actor_rollout_ref.rollout.temperature)
    layout = run.run.plan(run.observed, actor)
    run.run.save(run.step, lambda: None)
    added = [] if layout is None else layout.added
    return {each.response.key.partition("|")[0]: each for each in added}, sorted(actor.passes)


@pytest.fixture
def protecting(launch, tmp_path):
    def make(temperature, protected=(FIRST,), overrides="", resume=None, **details):
        settings = [
            GRPO,
            f"actor_rollout_ref.rollout.temperature={temperature}",
            "+actor_rollout_ref.actor.fsdp_config.mixed_precision.param_dtype=fp32",
            f"algorithm.protect_files={write_rows(tmp_path / 'old.parquet', protected)}",
            "algorithm.protect_row_share=1 algorithm.anchor_weight=1 algorithm.anchor_floor=0",
            "algorithm.norm_adv_by_std_in_grpo=false",  # so a unit is 0.75
            overrides,
        ]
        return launch(ROWS, overrides=" ".join(settings), resume=resume, **details).begin(resume or 0)

    return make


def assert_pushed(replayed, then, now, logit=1.0):
    """By its slip at the temperature `then`, from a logit of 2, and with the log-probabilities of the update's."""
    slip = 1 - probability(logit, then) / probability(2.0, then)
    assert replayed.advantages == pytest.approx([0.75 * slip] * 2, abs=1e-6)
    assert np.exp(replayed.log_probs) == pytest.approx([probability(logit, now)] * 2)


@pytest.mark.parametrize(("then", "now"), [(0.6, 1.0), (1.0, 0.6)])
def test_after_a_resume_only_the_models_own_drift_is_slip(protecting, caplog, then, now):
    caplog.set_level(logging.INFO)
    step(protecting(then))
    resumed = protecting(now, resume=1)
    assert f"1 kept responses were scored at a temperature of {then:g}, and this run's is {now:g}" in caplog.text
    step(resumed)
    assert resumed.run.reporter.metrics()["retain/slip"] == pytest.approx(0, abs=1e-7)

    replayed, passes = step(protecting(now, resume=1), logit=1.0)  # it had drifted before the change
    assert_pushed(replayed["first"], then, now)
    assert passes == [(0.6, 1), (1.0, 1)]


def test_a_run_that_keeps_its_temperature_scores_each_response_once(protecting, caplog):
    caplog.set_level(logging.INFO)
    step(protecting(0.6))
    replayed, passes = step(protecting(0.6, resume=1), logit=1.0)
    assert_pushed(replayed["first"], 0.6, 0.6)
    assert passes == [(0.6, 1)] and "temperature" not in caplog.text.replace("test_temperature", "")


def test_each_stage_keeps_its_temperature_through_one_that_only_hands_on_an_edit_and_a_copy(
    protecting, launch, tmp_path
):
    def after(stage):
        return f"algorithm.memory_bank_init_path={tmp_path}/{stage}/global_step_1"

    step(protecting(0.5, name="one"))
    step(protecting(0.8, [SECOND, THIRD], after("one"), name="two"))
    watching = f"{GRPO} +preset=watch actor_rollout_ref.rollout.temperature=1.5 {after('two')}"
    step(launch(ROWS, overrides=watching, name="three").begin())

    folder = tmp_path / "three" / "global_step_1"
    opened = checkpoint.read(folder)
    opened.kept.remove(identify(THIRD).key)
    edits.commit(opened, {identify(THIRD).key})
    edits.pack(folder)
    shutil.copytree(folder, tmp_path / "copy" / "global_step_1")

    last = protecting(1.0, [THIRD], after("copy"), name="four")
    step(last)
    replayed, passes = step(last, logit=1.0)
    for source, then in {"first": 0.5, "second": 0.8, "third": 1.0}.items():
        assert_pushed(replayed[source], then, 1.0)
    assert passes == [(0.5, 1), (0.8, 1), (1.0, 1), (1.0, 2)]


def test_a_response_from_the_journal_is_scored_at_the_temperature_of_its_launch(protecting):
    protecting(0.6)  # which ends before its first step
    again = protecting(0.6)
    assert again.pre_initialised == []
    step(again)
    protecting(1.0, [FIRST, SECOND], resume=1)
    resumed = protecting(1.0, [FIRST, SECOND], resume=1)
    assert resumed.pre_initialised == []
    step(resumed)
    replayed, _ = step(resumed, logit=1.0)
    assert_pushed(replayed["first"], 0.6, 1.0)
    assert_pushed(replayed["second"], 1.0, 1.0)


def test_a_rescue_and_a_new_success_need_only_the_runs_temperature(launch):
    anchors = f"{GRPO} algorithm.anchor_weight=1 actor_rollout_ref.rollout.temperature=0.6"
    step(launch(ROWS, overrides=anchors).begin(), rewards=[1] * 2 * N)
    replayed, passes = step(launch(ROWS, overrides=f"{GRPO} algorithm.rescue=true", resume=1).begin(1))
    assert passes == [(1.0, 2)]
    assert np.exp(replayed["scripted"].log_probs) == pytest.approx([probability(2.0, 1.0)] * 2)

    warmer = launch(ROWS, overrides=f"{GRPO} algorithm.anchor_weight=1", resume=1).begin(1)
    step(warmer, rewards=[1] * N + [0] * N)
    assert [warmer.run.memory.kept.entry(identify(each).key).temperature for each in ROWS] == [1.0, 0.6]


def test_a_state_of_version_5_takes_the_temperature_of_its_bank(protecting, tmp_path):
    step(protecting(0.6))
    path = tmp_path / "run" / "global_step_1" / checkpoint.STATE_FILE
    with np.load(path) as stored:
        arrays = {name: stored[name] for name in stored if name != "kept_temperature"}
    header = arrays["header"].tobytes().replace(b'"version": %d' % state_file.VERSION, b'"version": 5', 1)
    np.savez(path, **arrays | {"header": np.frombuffer(header, dtype=np.uint8)})
    assert state_file.read(path).version == 5

    step(protecting(1.0, resume=1))
    replayed, _ = step(protecting(0.8, resume=2), logit=1.0)
    assert_pushed(replayed["first"], 0.6, 0.8)
