"""Writes a file of problems as verl parquet."""

import re
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from retain_grpo.data.scorers import unscorable_sources
from retain_grpo.grading.answers import ANSWER_FORMS, BOXED_INSTRUCTION, plain_number
from retain_grpo.grading.golds import accepted_answers
from retain_grpo.grading.graders import VERL, Grader
from retain_grpo.grading.problem import Problem
from retain_grpo.tables.cells import errors_at
from retain_grpo.tables.columns import ColumnSettings
from retain_grpo.tables.problem_reader import read_problems
from retain_grpo.util.console import show_first_problem, warn
from retain_grpo.util.errors import RetainError
from retain_grpo.util.files import atomic_writer

_ZERO_PADDED = re.compile(r"0\d+")


def convert(
    source: Path, output: Path, data_source: str, instruction: str | None, columns: ColumnSettings, leading_zeros: str
) -> int:
    """Write `source` as verl parquet, and return the number of problems.

    A row that has a data_source is taken to have its instruction already, unless one is given.
    `leading_zeros` is keep, drop or auto.
    """
    problems = read_problems(source, columns)
    scorers_instruction = None
    # With an instruction of the user's, converting does not need verl.
    with suppress(ImportError) if instruction is not None else nullcontext():
        scorers_instruction = _instruction_for(data_source)
    needs_instruction = instruction is None and not all(problem.data_source for problem in problems)
    if needs_instruction and scorers_instruction is None and not unscorable_sources([data_source]):
        raise RetainError(f"verl's scorer for {data_source!r} does not take a short answer. Give --instruction.")
    usual = scorers_instruction or BOXED_INSTRUCTION

    truths = [problem.ground_truth for problem in problems]
    if scorers_instruction is not None:
        truths = _one_text_each(truths, source)
    truths = _with_plain_numbers(truths, leading_zeros, source)
    if any(isinstance(truth, list) for truth in truths):  # a parquet column has one type
        truths = [[truth] if isinstance(truth, str) else truth for truth in truths]
    rows: list[dict[str, Any]] = []
    for index, (problem, truth) in enumerate(zip(problems, truths, strict=True)):
        default = None if problem.data_source else usual
        prompt = _asking(problem, default if instruction is None else instruction)
        gold = {"style": "rule", "ground_truth": truth}
        extra_info = {"index": index} | problem.extra_info
        rows.append({"data_source": data_source, "prompt": prompt, "reward_model": gold, "extra_info": extra_info})
    show_first_problem(str(source), replace(problems[0], messages=rows[0]["prompt"]).transcript(), truths[0])
    try:
        table = pa.Table.from_pylist(rows)
        with atomic_writer(output) as stream:
            pq.write_table(table, stream)
    except (pa.ArrowException, OverflowError, UnicodeEncodeError) as error:
        raise RetainError(
            f"Parquet cannot hold the answers or extra_info of {source}: {error}. Look for a field that mixes types, "
            "or that holds an empty object or an integer beyond 64 bits."
        ) from None
    return len(rows)


def _asking(problem: Problem, instruction: str | None) -> list[dict[str, Any]]:
    """The problem's messages, with `instruction` at the end of the user's last."""
    messages = list(problem.conversation(""))
    if instruction:
        last = max((place for place, turn in enumerate(messages) if turn.get("role") == "user"), default=-1)
        messages[last] = messages[last] | {"content": f"{messages[last]['content']}\n\n{instruction}"}
    return messages


def _instruction_for(data_source: str) -> str | None:
    """The instruction that asks for what verl's scorer for this source reads. None if no short answer passes."""
    if unscorable_sources([data_source]):
        warn(f"verl has no scorer for {data_source!r}. To train on it, set reward.custom_reward_function.path.")
        return None
    probe = Problem("probe", "", "42", data_source=data_source)
    with suppress(TypeError, KeyError, ValueError, AttributeError):  # the scorer wants a structure for its ground truth
        for form, instruction in ANSWER_FORMS.items():
            if (Grader(VERL).grade(probe, form.format(42)).score or 0) >= 1:
                return instruction
    return None


def _one_text_each(truths: list[Any], source: Path) -> list[str]:
    """One text for each gold answer. verl's scorers of short answers give 0 against anything else."""
    with errors_at(f"{source}, for verl's scorer of --data_source"):
        accepted = list(map(accepted_answers, truths))
    if several := [answers for answers in accepted if len(answers) > 1]:
        warn(
            f"{source}: {len(several)} problems accept several answers, such as {' or '.join(several[0])[:100]}. "
            "verl's scorer takes one, so the first is written."
        )
    return [answers[0] for answers in accepted]


def _with_plain_numbers(truths: list[Any], leading_zeros: str, source: Path) -> list[Any]:
    """The gold answers with whole numbers spelt as verl's scorers expect, and leading zeros kept or dropped."""
    padded = [truth for truth in truths if isinstance(truth, str) and _ZERO_PADDED.fullmatch(truth)]
    drops_zeros = leading_zeros == "drop"
    if padded and leading_zeros == "auto":
        # AIME pads its answers to three digits. Codes and strings of bits need their zeros.
        drops_zeros = all(len(truth) == 3 for truth in padded) and not set("".join(padded)) <= {"0", "1"}
        done, other = ("dropped", "keep") if drops_zeros else ("kept", "drop")
        warn(
            f"{source}: the leading zeros of {len(padded)} gold answers, such as {padded[0]}, are {done}. "
            f"verl's scorers compare text. To {other} them, give --leading_zeros {other}."
        )

    def plain(truth: Any) -> Any:
        if isinstance(truth, list):
            return list(map(plain, truth))
        if not isinstance(truth, str) or (_ZERO_PADDED.fullmatch(truth) and not drops_zeros):
            return truth
        return plain_number(truth)

    return list(map(plain, truths))
