"""Prints the results of `eval` and `compare`. Every table comes with the shares that say how far to trust it."""

from typing import Any

from retain_grpo.evaluation.metrics import doubtful_shares
from retain_grpo.util.console import printable
from retain_grpo.util.table import Table

_LISTED_PROBLEMS = 10
_SHARES = ("cut off", "guessed", "unanswered")


def show_evaluation(results: dict[str, Any]) -> None:
    """One model's pass@k on each dataset."""
    for name, dataset in results["datasets"].items():
        extremes = f"{dataset['never_correct']} never and {dataset['always_correct']} always right"
        print(f"{printable(name)}: {dataset['n_problems']} problems, {extremes}")
        columns = (dataset[column].values() for column in ("pass_at_k", "pass_at_k_interval", "majority_at_k"))
        rows = [
            [label.removeprefix("pass@"), f"{rate:.3f}", f"{low:.3f} to {high:.3f}", f"{majority:.3f}"]
            for label, rate, (low, high), majority in zip(dataset["pass_at_k"], *columns, strict=True)
        ]
        print(Table(["k", "pass@k", "95% interval", "majority@k"], rows).as_markdown())
        counts = dataset["responses"]
        unit, length = next(iter(dataset["response_length"].items()))
        kinds = ("right", "wrong", "truncated", "timeouts", "grader_errors")
        outcomes = ", ".join(f"{counts[kind]} {kind.replace('_', ' ')}" for kind in kinds)
        print(f"Responses: {outcomes}. Length in {unit}: mean {length['mean']:.0f}, longest {length['max']}.")
        cut_off, guessed, unanswered = _percentages(doubtful_shares(dataset))
        if counts["guessed"]:
            guessed += f", with {counts['guessed_right']} of the right ones"
        print(
            f"Cut off: {cut_off}. Guessed: {guessed}. Unanswered: {unanswered}. "
            f"Gold answers compared as text: {len(dataset['golds_compared_as_text'])}.\n"
        )


def show_steps(by_step: dict[int, dict[str, Any]]) -> None:
    """For each dataset, a row for each step, with the values of k that all the steps have."""
    for name in next(iter(by_step.values()))["datasets"]:
        datasets = {step: results["datasets"][name] for step, results in by_step.items()}
        first = next(iter(datasets.values()))
        labels = [
            label for label in first["pass_at_k"] if all(label in each["pass_at_k"] for each in datasets.values())
        ]
        rows = []
        for step, dataset in datasets.items():
            rates = [f"{dataset['pass_at_k'][label]:.3f}" for label in labels]
            failures = dataset["responses"]["timeouts"] + dataset["responses"]["grader_errors"]
            shares = _percentages(doubtful_shares(dataset))
            rows.append([str(step), str(dataset["n_problems"]), *rates, *shares, str(failures)])
        print(printable(name))
        print(Table(["step", "problems", *labels, *_SHARES, "not graded"], rows).as_markdown(), end="\n\n")


def show_comparison(results: dict[str, Any]) -> None:
    """What `compare` found on each dataset."""
    for name, dataset in results["datasets"].items():
        print(f"{printable(name)}: {dataset['n_problems']} problems, first against last")
        rows = []
        for label, k in dataset["pass_at_k"].items():
            interval = " to ".join(f"{end:+.3f}" for end in k["interval"] or [])
            rows.append([label, f"{k['before']:.3f}", f"{k['after']:.3f}", f"{k['change']:+.3f}", interval])
        shares = list(map(_percentages, dataset["shares"]))
        rows += [[*row, "", ""] for row in zip(_SHARES, shares[0], shares[-1], strict=True)]
        print(Table(["", "before", "after", "change", "95% interval"], rows).as_markdown())
        for kind, verb in (("forgotten", "fell"), ("learned", "rose")):
            noise = f"noise alone would give {dataset[f'raw_{kind}_by_noise']:.1f}"
            print(f"{kind.capitalize()}: {dataset[kind]}. The rate of {dataset[f'raw_{kind}']} {verb}; {noise}.")
            _list_problems(dataset[f"{kind}_problems"])
        if dataset["cut_off"]:
            print(f"Cut off: {dataset['cut_off']}. These fell, but might not have if their responses had ended.")
            _list_problems(dataset["cut_off_problems"])
        if len(dataset["successive"]) > 1:
            rows = []
            for label, step, own in zip(results["evaluations"][1:], dataset["successive"], shares[1:], strict=True):
                counts = [str(step[kind]) for kind in ("learned", "forgotten", "cut_off")]
                rows.append([label, f"{step['pass_at_k']['pass@1']['change']:+.3f}", *counts, *own])
            print(Table(["to", "pass@1", "learned", "forgotten", "fell, cut off", *_SHARES], rows).as_markdown())
        print()


def _list_problems(problems: list[dict[str, Any]]) -> None:
    for found in problems[:_LISTED_PROBLEMS]:
        counts = "{before[c]}/{before[n]} -> {after[c]}/{after[n]}".format(**found)
        print(f"  {counts}  {printable(found['problem'][:80])}")


def _percentages(shares: dict[str, float | None]) -> list[str]:
    return ["unknown" if share is None else f"{share:.1%}" for share in shares.values()]
