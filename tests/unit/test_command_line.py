"""The habits of a command line, and what a command must not replace or show."""

import argparse
import gzip
import json
import re
import shlex
import sys

import pytest

from retain_grpo.cli.main import main
from retain_grpo.evaluation.outputs import shareable
from retain_grpo.util.files import write_text
from retain_grpo.util.log import logger
from support.paths import INPUTS, SAMPLES

ESCAPE = "\x1b[2J"

pytestmark = pytest.mark.usefixtures("no_workers")


def dump(*outputs, question="3+4?"):
    return "".join(json.dumps({"input": question, "gts": "7", "output": text}) + "\n" for text in outputs)


def test_a_folder_of_dumps_is_graded_step_by_step(cli, tmp_path):
    folder = tmp_path / "val"
    folder.mkdir()
    (folder / "2.jsonl").write_text(dump(*["7"] * 8))
    (folder / "10.jsonl.gz").write_bytes(gzip.compress(dump(*["8"] * 8).encode()))
    (folder / "11.jsonl").touch()
    status, output, error = cli("eval", "--generations", folder, "--json", "--output", tmp_path / "eval")
    results = json.loads(output)
    rates = {step: each["datasets"]["val"]["pass_at_k"]["pass@1"] for step, each in results["steps"].items()}
    assert (status, rates, results["comparison"]["datasets"]["val"]["forgotten"]) == (0, {"2": 1, "10": 0}, 1)
    assert json.loads((tmp_path / "eval/step_10.json").read_text()) == results["steps"]["10"]
    assert "11.jsonl is empty" in error
    (folder / "11.jsonl").write_text(dump("7", question="Another?"))
    status, output, error = cli("eval", "--generations", folder)
    assert status == 0 and "| 11 " in output and "no problem in common" in error


def test_a_result_of_other_responses_or_settings_is_not_replaced(cli, tmp_path):
    def grade(*flags):
        return cli("eval", "--generations", tmp_path / "1.jsonl", "--output", tmp_path / "e.json", *flags)

    (tmp_path / "1.jsonl").write_text(dump("7", "8"))
    assert grade()[0] == grade()[0] == 0
    first = (tmp_path / "e.json").read_text()
    assert str(tmp_path) not in first
    assert "a different k." in grade("--k", 1)[2]
    (tmp_path / "1.jsonl").write_text(dump("7", "7"))
    assert "a different responses." in grade()[2]
    assert (tmp_path / "e.json").read_text() == first
    (tmp_path / "e.json").write_text("My notes")
    assert grade()[0] == 2 and grade("--overwrite")[0] == 0


def test_guessed_answers_are_counted_apart(cli, tmp_path):
    (tmp_path / "1.jsonl").write_text(
        dump(r"\boxed{7}", "Adding them gives us 7 here.", "Adding them gives us 8 here.", "")
    )
    shown = cli("eval", "--generations", tmp_path / "1.jsonl")[1]
    assert "Guessed: 50.0%, with 1 of the right ones. Unanswered: 25.0%." in shown


def test_compare_says_when_an_older_file_hides_which_responses_were_cut_off(cli, tmp_path):
    older = json.loads((SAMPLES / "v2/evaluation.json").read_text()) | {"sha256": None}
    older["datasets"]["sums"]["responses"]["truncated"] = 1
    (tmp_path / "older.json").write_text(json.dumps(older))
    assert "does not say which" in cli("compare", SAMPLES / "v2/evaluation.json", tmp_path / "older.json")[2]


def test_shared_settings_hold_no_folder_and_no_token():
    engine = {"download_dir": "/home/me/cache", "hf_token": "secret", "dtype": "float16"}
    settings = {"model_dir": "/home/me/model", "instruction": "/no_think", "engine_kwargs": engine}
    engine = {"download_dir": "cache", "hf_token": "hidden", "dtype": "float16"}
    assert shareable(settings) == {"model_dir": "model", "instruction": "/no_think", "engine_kwargs": engine}


def test_a_rewritten_file_keeps_its_mode(tmp_path):
    (tmp_path / "private").touch(0o600)
    write_text(tmp_path / "private", "new")
    assert (tmp_path / "private").stat().st_mode & 0o777 == 0o600


def test_escape_codes_in_a_name_do_not_reach_the_terminal(cli, tmp_path):
    path = tmp_path / f"a{ESCAPE}.jsonl"
    shown = [*cli("eval", "--generations", path)[1:]]
    path.write_text(dump("7"))
    for name in ("x", ESCAPE, "y"):
        shown += cli("eval", "--generations", path, "--output", tmp_path / f"{name}.json")[1:]
    shown += cli("compare", *(tmp_path / f"{name}.json" for name in ("x", ESCAPE, "y")))[1:]
    shown.append(logger.handlers[0].format(logger.makeRecord("", 30, "", 0, "%s", (path,), None)))
    assert "is not a file" in shown[1] and "\x1b" not in "".join(shown)


def test_a_dash_names_no_file(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, _, error = cli("eval", "--generations", INPUTS / "percent.jsonl", "--output", "-")
    assert (status, list(tmp_path.iterdir())) == (2, []) and "`-`" in error


def test_running_out_of_memory_is_a_message(cli, monkeypatch):
    def exhaust(_):
        raise MemoryError

    monkeypatch.setattr("retain_grpo.cli.eval._compare", exhaust)
    status, _, error = cli("compare", "a.json")
    assert status == 2 and "out of memory" in error


@pytest.mark.parametrize("on_terminal", [True, False])
def test_progress_has_a_total_and_shows_only_on_a_terminal(cli, monkeypatch, on_terminal):
    monkeypatch.setattr("retain_grpo.util.progress._SECONDS_BEFORE_SHOWING", 0)
    monkeypatch.setattr(type(sys.stderr), "isatty", lambda _: on_terminal)
    error = cli("eval", "--generations", INPUTS / "percent.jsonl")[2]
    actions = set(re.findall(r"\r([A-Z][a-z ]+): +0%", error))
    assert actions == ({"Reading", "Checking gold answers", "Grading"} if on_terminal else set())


def test_every_help_has_a_description_and_an_example_that_parses(monkeypatch):
    def parsers_in(parser):
        yield parser
        for action in parser._actions:
            if isinstance(action, argparse._SubParsersAction):
                for child in action.choices.values():
                    yield from parsers_in(child)

    def stop(parser, _):
        raise LookupError(parser)

    with monkeypatch.context() as patch, pytest.raises(LookupError) as stopped:
        patch.setattr(argparse.ArgumentParser, "parse_args", stop)
        main([])
    top, *commands = parsers_in(stopped.value.args[0])
    assert len(commands) > 15
    for parser in commands:
        example = shlex.split(parser.format_help().rpartition("example:")[2])
        assert len(parser.description.split()) > 3
        assert parser.prog.split()[-1] in example
        assert top.parse_args(example[1:]).run
