"""The settings' defaults and bounds, as docs/configuration.md gives them."""

import math
from dataclasses import asdict

import pytest

from retain_grpo import PromptMemoryBank, RetainError
from retain_grpo.core.settings import BankSettings, MemorySettings
from retain_grpo.util.validation import validated

PROTECTING = {"protect_files": "old.parquet"}
REAL_NUMBERS = [name for name, default in asdict(MemorySettings()).items() if isinstance(default, float)]


def as_typed(**values):
    return validated(MemorySettings, values, "algorithm.{}".format)


def test_the_banks_defaults_are_the_papers():
    papers = BankSettings(8, warmup_steps=1, kl_gamma=0, mastery_soft_alpha=0, mastery_filter="zero", reward_range=None)
    assert PromptMemoryBank().settings == BankSettings() == papers


def test_the_banks_settings_become_plain_numbers():
    settings = BankSettings(kl_gamma=1, mastery_soft_alpha=2, reward_range=[-1, 3])
    assert repr((settings.kl_gamma, settings.mastery_soft_alpha, settings.reward_range)) == "(1.0, 2.0, (-1.0, 3.0))"


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("rollout_n", ["8", 2**31]),
        ("warmup_steps", [-1, True, 0.5]),
        ("kl_gamma", [-0.5, True, "1", math.inf]),
        ("reward_range", [1, (1,), (0, 1, 2), (1, 1), (0, math.inf), ("0", 1)]),
    ],
)
def test_the_bank_refuses_what_only_resembles_a_setting(name, values):
    for value in values:
        with pytest.raises(RetainError, match=f"^{name} "):
            BankSettings(**{name: value})


def test_by_default_the_memory_only_observes():
    settings = MemorySettings()
    assert (settings.schedules_prompts, settings.keeps_responses, settings.anchor_strength) == (False, False, 0)


def test_the_defaults_of_replay():
    settings = MemorySettings()
    assert (settings.rescue_weight, settings.kept_responses_max_mb) == (1, None)
    assert (settings.anchor_floor, settings.anchor_fall_gamma) == (0, 0)
    assert (settings.protect_row_share, settings.anchor_token_share) == (0.0625, 1)


@pytest.mark.parametrize(
    ("values", "share"),
    [
        ({"anchor_weight": 1}, 0.25),
        (PROTECTING, 0),
        ({**PROTECTING, "anchor_weight": 1.6}, 0),
        ({"anchor_weight": 0, "anchor_row_share": 0.5}, 0),
        ({**PROTECTING, "anchor_row_share": 0.5}, 0.5),
        ({**PROTECTING, "anchor_weight": 1, "anchor_row_share": 0}, 0),
    ],
)
def test_the_runs_own_successes_are_anchored_only_if_a_key_asks_for_it(values, share):
    assert as_typed(**values).own_row_share == share


@pytest.mark.parametrize(
    ("values", "schedules", "keeps"),
    [
        ({"degradation_gamma": 0.5}, True, False),
        ({"review_max_interval": 2}, True, False),
        ({"review_max_interval": 2**31 - 1}, True, False),
        ({"rescue": True, "rescue_max_uses": 1, "keep_key": "k"}, False, True),
        ({"anchor_weight": 0.5}, False, True),
        (PROTECTING, False, True),
        ({"anchor_weight": 0, "anchor_floor": 0.5, "anchor_row_share": 0, "review_max_interval": 0}, False, False),
        ({"rescue_weight": 0, "kept_responses_max_mb": 0}, False, False),
    ],
)
def test_what_each_setting_turns_on(values, schedules, keeps):
    settings = as_typed(**values)
    assert (settings.schedules_prompts, settings.keeps_responses) == (schedules, keeps)


def test_protected_files_get_anchors_of_1_6_units_unless_a_weight_is_given():
    assert MemorySettings(**PROTECTING).anchor_strength == 1.6
    assert MemorySettings(**PROTECTING, anchor_weight=0.5, anchor_floor=0.1).anchor_strength == 0.5
    assert MemorySettings(**PROTECTING, anchor_floor=0.1).anchor_floor == 0.1


@pytest.mark.parametrize(("files", "paths"), [(None, []), ("ab", ["ab"]), (["a", "b"], ["a", "b"])])
def test_protect_files_is_one_path_or_many(files, paths):
    assert MemorySettings(protect_files=files).protected_paths == paths


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, value) for name in [*REAL_NUMBERS, "anchor_weight"] for value in (-0.5, math.inf)),
        ("review_max_interval", -1),
        ("review_max_interval", 2**31),
        ("protect_row_share", 0),
        ("rescue_max_uses", 0),
        ("rescue_max_uses", 2**31),
        ("keep_key", ""),
        ("keep_max_luck", 0),
        ("keep_max_luck", 1),
    ],
)
def test_a_value_out_of_bounds_is_named(name, value):
    with pytest.raises(RetainError, match=f"^algorithm.{name} cannot be"):
        as_typed(**{name: value})


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"rescue": True, "rescue_weight": 0}, "rescue_weight of 0"),
        ({"rescue": True, "kept_responses_max_mb": 0}, "need kept_responses_max_mb"),
        ({"protect_files": ["old.parquet", ""]}, "empty path"),
        ({**PROTECTING, "anchor_weight": 0}, "anchor_weight must not be 0"),
        ({"anchor_weight": 1, "anchor_row_share": 0}, "need anchor_row_share and anchor_token_share"),
        ({"anchor_weight": 1, "anchor_token_share": 0}, "need anchor_row_share and anchor_token_share"),
        ({"anchor_floor": 0.5}, "anchor_floor shapes anchors, which are off"),
        ({"anchor_fall_gamma": 0.5}, "anchor_fall_gamma shapes anchors"),
        ({**PROTECTING, "anchor_fall_gamma": 0.5}, "Set anchor_row_share too"),
        ({"anchor_row_share": 0.5}, "anchor_row_share shapes anchors"),
        ({"anchor_token_share": 0.5}, "anchor_token_share shapes anchors"),
        ({"protect_row_share": 0.5}, "protect_row_share shapes anchors"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(values, message):
    with pytest.raises(RetainError, match=message):
        MemorySettings(**values)


@pytest.mark.parametrize("floored", [PROTECTING, {"anchor_row_share": 0.5}])
def test_beside_transcripts_a_floor_needs_other_anchors_to_act_on(floored):
    transcripts = {"protect_transcripts": "chats.jsonl", "anchor_floor": 0.5}
    assert as_typed(**transcripts, **floored).anchor_floor == 0.5
    with pytest.raises(RetainError, match="anchored with no floor"):
        as_typed(**transcripts, anchor_row_share=0)
