"""What to change in the next run. Each piece of advice rests on a figure of this one, and gives the flags to add."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

from retain_grpo.core.settings import MemorySettings
from retain_grpo.report.protection import HIGH_SLIP
from retain_grpo.report.verdict import Figures, fallen_by_cuts, source_name, surely_fallen
from retain_grpo.runs.prompt_set import TRAINING, UNKNOWN_SOURCE, VALIDATION

# Shares below which a change is not worth a new run: of the prompts, and of what training spent.
_FEW_PROMPTS = 0.01
_LITTLE_WASTE = 0.2
_LOWER_RATE = "actor_rollout_ref.actor.optim.lr=HALF_OF_YOURS"
_EIGHT_SAMPLES = " ".join(
    f"actor_rollout_ref.rollout.val_kwargs.{setting}" for setting in ("n=8", "do_sample=true", "temperature=1.0")
)


class Advice(NamedTuple):
    """A finding with what to do about it, and the flags that do it. Capitals in them are for the user to fill in."""

    text: str
    flags: str = ""


def advice_for(main: Figures, others: list[Figures], settings: Mapping[str, Any] | None) -> list[Advice]:
    """A few pieces, the most pressing first. `settings` are those that the run recorded, or None with no memory."""
    if main["no_verdict"]:
        return []  # the verdict says what it needs
    if main["never_solved"] == main["prompts"]:
        return [
            Advice(f"None of {main['rollouts']:,} rollouts counts as right. Say which do.", "--success_threshold SCORE")
        ]
    sets = [main, *others]
    advice = [
        *_on_protection(main.get("protected", []), settings or {}),
        *_on_training(main, settings or {}),
        *islice(_on_held_out(main, sets), 1),
        *_on_cuts(sets),
    ]
    if not advice:
        advice += _on_too_little_evidence(sets)
    # A tied pair says little of its prompt. Its run may also be one of retain_grpo, which only a checkpoint would show.
    if main["waste"] and main.get("group_size") != 2:
        advice += _on_waste(main, settings)
    return advice or [Advice("Nothing in this run calls for a change.")]


def _on_protection(protected: list[Figures], settings: Mapping[str, Any]) -> Iterator[Advice]:
    findings = [f"{source_name(each)} lost {_points(each['check'])}" for each in protected if each["outcome"] == "fell"]
    for each in protected:
        if each["outcome"] != "kept" and (each["slip"] or 0) > HIGH_SLIP:
            findings.append(f"{source_name(each)} has a slip of {each['slip']:.2f}")
    if findings:
        share = 2 * (settings.get("protect_row_share") or MemorySettings.protect_row_share)
        text = f"Protected {findings[0]}. Give it twice the rows, or else lower the learning rate."
        yield Advice(text, f"algorithm.protect_row_share={share:g}")
    if doubtful := list(filter(_is_in_doubt, protected)):
        yield _on_checking(doubtful)


def _is_in_doubt(source: Figures) -> bool:
    """Whether a protected source is neither shown to have fallen, nor to have held on prompts that have no anchor."""
    if source["outcome"] == "kept":
        return source["check"]["same_prompts"]
    return source["outcome"] != "fell"


def _on_checking(doubtful: list[Figures]) -> Advice:
    """How to find out whether protection held for these sources. It speaks of the first."""
    source = doubtful[0]
    more = f" and {len(doubtful) - 1:,} more" if len(doubtful) > 1 else ""
    finding = f"Nothing shows that protection held for {source_name(source)}{more}."
    if source["check"] and not source["check"]["same_prompts"]:
        return Advice(f"{finding} Validate on more of its prompts, or on more samples of each.", _EIGHT_SAMPLES)
    if source["unknown_held_out"]:
        return Advice(f"{finding} Name the validation files, for their sources.", "retain-grpo report ... --data FILE")
    remedy = "Validate on other prompts with that data_source."
    if source["transcripts"] == source["prompts"]:
        remedy = "Validate on prompts of the same skill that a reward function can score, under that data_source."
    flags = "data.val_files=[YOURS,HELD_OUT] trainer.test_freq=20 trainer.validation_data_dir=DIR"
    return Advice(f"{finding} {remedy}", flags)


def _on_training(main: Figures, settings: Mapping[str, Any]) -> Iterator[Advice]:
    if main["set"] != TRAINING:
        return
    finding = f"{_how_many(main)} of the training prompts fell"
    if main["pass_rate_fell"] and fallen_by_cuts(main) <= _fallen(main):
        yield Advice(f"The pass rate in training lost {_points(main)}. Lower the learning rate.", _LOWER_RATE)
    elif _many_fell(main) and _replays_its_own(settings):
        yield Advice(f"{finding}, though the run replays its successes. Lower the learning rate.", _LOWER_RATE)
    elif _many_fell(main):
        yield Advice(f"{finding}. Keep each prompt's latest success, and train on it as it slips.", "+preset=anchor")


def _replays_its_own(settings: Mapping[str, Any]) -> bool:
    keys = ("anchor_weight", "anchor_row_share", "protect_files", "protect_transcripts")
    anchoring = MemorySettings(**{key: settings[key] for key in keys if key in settings})
    return bool(settings.get("rescue") or anchoring.own_row_share)


def _on_held_out(main: Figures, sets: list[Figures]) -> Iterator[Advice]:
    protected = {source["source"] for source in main.get("protected", [])}  # these have had their advice
    trained = {source["source"] for source in main["sources"] if main["set"] == TRAINING} - {UNKNOWN_SOURCE}
    for each in sets:
        if each["set"] == TRAINING or fallen_by_cuts(each) > _fallen(each):
            continue
        for source in each["sources"]:
            if not source["pass_rate_fell"] or source["protected"] or source["source"] in protected:
                continue
            subject = "The pass rate" if source["source"] == UNKNOWN_SOURCE else source_name(source)
            finding = f"{subject} lost {_points(source)} in {each['set']}."
            if source["source"] in trained:
                yield Advice(f"{finding} Try a lower learning rate.", _LOWER_RATE)
            else:
                text = f"{finding} If the run does not train on such prompts, protect some that you do not validate on."
                yield Advice(text, "algorithm.protect_files=FILE")
        if _many_fell(each) and not protected:
            finding = f"{_how_many(each)} prompts fell in {each['set']}."
            yield Advice(f"{finding} Try a lower learning rate.", _LOWER_RATE)


def _on_cuts(sets: list[Figures]) -> Iterator[Advice]:
    most = max(sets, key=fallen_by_cuts)
    if fallen_by_cuts(most) >= max(1, _FEW_PROMPTS * most["prompts"]):
        text = f"{fallen_by_cuts(most):,} in {most['set']} fell as their responses ran out of room. Give them more."
        is_eval = most["set"] not in (TRAINING, VALIDATION)
        yield Advice(text, "retain-grpo eval ... --max_tokens MORE" if is_eval else "data.max_response_length=MORE")


def _on_too_little_evidence(sets: list[Figures]) -> Iterator[Advice]:
    """Keeps a run that cannot show a fall from passing for one that had none."""
    estimated = [each for each in sets if each["estimated_fallen"] is not None]
    for each in estimated:
        if each["estimated_fallen"] >= max(2, 2 * _FEW_PROMPTS * each["prompts"]) and not surely_fallen(each):
            finding = f"About {each['estimated_fallen']:,} prompts in {each['set']} may have fallen, or none."
            yield Advice(f"{finding} More samples of two checkpoints settle it.", "retain-grpo eval ... --n 32")
            return
    if not estimated and all(2 * each["too_few_samples"] > each["prompts"] for each in sets):
        finding = (
            f"{sets[0]['too_few_samples']:,} of {sets[0]['prompts']:,} prompts had too few samples to show a fall."
        )
        flags = f"trainer.validation_data_dir=DIR trainer.test_freq=20 {_EIGHT_SAMPLES}"
        yield Advice(f"{finding} Validate on a fixed set, with several samples of each prompt.", flags)


def _on_waste(main: Figures, settings: Mapping[str, Any] | None) -> Iterator[Advice]:
    waste = main["waste"]
    always = waste["always_right"] / waste["total"]
    never = waste["never_right"] / waste["total"]
    went = f"of the {waste['unit']} went to groups"
    known = settings or {}
    # `ema_grpo` gives a group with equal rewards a gradient, against the bank.
    may_skip = not known.get("skip_zero_advantage") and known.get("adv_estimator") != "ema_grpo"
    if may_skip and always + never >= _LITTLE_WASTE:
        text = f"{always + never:.0%} {went} with equal rewards, which give no gradient. Leave them out of the update."
        yield Advice(text, "algorithm.skip_zero_advantage=auto")
    comes_back = 2 * main["visited_once"] < main["prompts"]
    rests = known.get("review_max_interval") or main.get("rollouts_saved")
    if comes_back and not rests and always >= _LITTLE_WASTE:
        flags = "algorithm.review_max_interval=8"
        if settings is None:
            flags += " algorithm.prompt_memory=true algorithm.pre_init_memory_bank=false"
        yield Advice(f"{always:.0%} {went} that were always right. Let mastered prompts rest.", flags)
    if never >= _LITTLE_WASTE:
        text = f"{never:.0%} {went} that were never right. Leave the hopeless prompts out of the next stage's data."
        yield Advice(text, "retain-grpo report ... --data FILE --export next.parquet --pass_rate 0.01 1")


def _many_fell(figures: Figures) -> bool:
    return surely_fallen(figures) > 0 and _fallen(figures) >= _FEW_PROMPTS * figures["prompts"]


def _fallen(figures: Figures) -> int:
    return max(figures["estimated_fallen"] or 0, surely_fallen(figures))


def _how_many(figures: Figures) -> str:
    return f"{'About' if _fallen(figures) == figures['estimated_fallen'] else 'At least'} {_fallen(figures):,}"


def _points(figures: Figures) -> str:
    return f"{100 * (figures['first_pass_rate'] - figures['last_pass_rate']):.0f} points"
