"""No prompt gets another's results in `report`, `import` or an export, and one prompt is never taken for two."""

import itertools
import json
import random

import pyarrow.parquet as pq
import pytest

from retain_grpo import PromptMemoryBank, load_run
from retain_grpo.data.keys import PromptIdentity, identify, transcript_key
from retain_grpo.runs.data_files import DataFiles
from retain_grpo.runs.run import read_runs
from retain_grpo.runs.run_files import RunFiles
from retain_grpo.store.history_writer import History, PromptList
from support.paths import INPUTS
from support.reports import data_in, data_row, write_dump, write_dumps, write_history
from support.scripted import row, write_rows

FALLS = [8, 8, 8, 0]
STAYS = [8, 8, 8, 8]


def chatml(text, _step=0):
    return f"user\n{text}\nassistant\n"


def dated(text, day):
    return f"system\n\nToday Date: {day:02} Mar 2026\n\nuser\n\n{text}assistant\n\n"


def log(folder, right, template=chatml, n=8, **more):
    """Dumps, from each text's successes at each step, or None. A response is its prompt's text and its step."""
    for step, counts in enumerate(zip(*right.values(), strict=True), start=1):
        rows = []
        for text, count in zip(right, counts, strict=True):
            said = {"input": template(text, step), "output": f"{text} at {step}", "gts": "4", **more}
            rows += [said | {"score": int(sample < count)} for sample in range(0 if count is None else n)]
        write_dump(folder, step, rows)
    return folder


@pytest.fixture
def data(tmp_path):
    def write(texts, name="train", **fields):
        rows = [row(text, **fields, index=index) for index, text in enumerate(texts)]
        return write_rows(tmp_path / f"{name}.parquet", rows)

    return write


@pytest.fixture
def exported(cli, tmp_path):
    """The rows that --pass_rate 0.9 1 exports."""

    def run(folder, *files):
        path = tmp_path / "chosen.parquet"
        status, _, said = cli("report", folder, "--data", *files, "--pass_rate", 0.9, 1, "--export", path)
        assert status == 0 or "was not written" in said, said
        return [] if status else pq.read_table(path).to_pylist()

    return run


@pytest.fixture
def imported(cli, tmp_path):
    """The bank, the chats and the messages of `import`."""

    def run(folder, *files):
        outputs = ["--output", tmp_path / "memory", "--transcripts", tmp_path / "chats.parquet"]
        status, _, said = cli("import", folder, "--data", *files, *outputs)
        assert status == 0, said
        bank = PromptMemoryBank.load(tmp_path / "memory" / "prompt_memory_bank.json")
        return bank, pq.read_table(tmp_path / "chats.parquet").to_pylist(), said

    return run


@pytest.mark.parametrize(("name", "solved"), [("lines_in_another_order", [1, 3, 5, 7]), ("prompt_inside_another", [])])
def test_only_the_rows_that_passed_are_exported(exported, name, solved):
    rows = exported(INPUTS / name, INPUTS / name / "train.jsonl")
    assert [each["extra_info"]["index"] for each in rows] == solved


def in_another_order(rng):
    return ["Sorted?\n" + "\n".join(lines) for lines in rng.sample(list(itertools.permutations("1234567")), 2000)]


def inside_one_another(rng):
    forms = ("{}*3", "1{}*3", "{}*3 mod 2", "Let x=1.\n{}*3", "{}*3\nNow double it.")
    return [form.format(number) for number in rng.sample(range(200, 1000), 400) for form in forms]


@pytest.mark.parametrize("known", [2000, 1000])
@pytest.mark.parametrize("make", [in_another_order, inside_one_another])
def test_among_2000_alike_none_gets_anothers_result(data, exported, imported, tmp_path, make, known):
    rng = random.Random(0)
    right = {text: [rng.choice([0, 2])] for text in make(rng)}
    texts = rng.sample(list(right), known)
    solved = [text for text in texts if right[text][0]]
    keys = {identify(row(text, index=index)).key: text for index, text in enumerate(texts)}
    folder = log(tmp_path / "run", right, n=2)
    train = data(texts)

    prompts = load_run(folder, train).prompts
    in_data = prompts[prompts.key.isin(keys)]
    assert sorted(zip(in_data.key, in_data.text, strict=True)) == sorted((key, chatml(keys[key])) for key in keys)
    assert [each["prompt"][0]["content"] for each in exported(folder, train)] == solved
    bank, chats, _ = imported(folder, train)
    assert len(bank) == known and [text for key, text in keys.items() if bank.mean(key) > 0.5] == solved
    said = {chat["messages"][0]["content"]: chat["messages"][1]["content"] for chat in chats}
    assert said == {text: f"{text} at 1" for text in solved}


def test_a_match_in_doubt_is_said_and_training_shows_validations_template(report, data, tmp_path):
    log(tmp_path / "run" / "rollouts", {"1*3": STAYS, "5*7": STAYS})
    log(tmp_path / "run" / "val", {"2+1*3": FALLS, "2+5*7": FALLS})
    (run,) = report(tmp_path / "run", "--data", data(["1*3", "5*7"]))
    assert [each["source"] for each in run["held_out"][0]["sources"]] == ["(unknown)"]
    (note,) = run["notes"]
    assert note.startswith("2 of 2 validation prompts hold a row's text") and "count as unmatched" in note


def test_two_logged_prompts_that_fit_one_row_get_neither(data, exported, tmp_path):
    folder = log(tmp_path / "run", {"Close <b>": STAYS, "Close ": FALLS, "Open": STAYS})
    assert [each["extra_info"]["index"] for each in exported(folder, data(["Close <b>", "Open"]))] == [1]


def test_a_log_with_no_ground_truth_matches_where_the_text_is_enough(report, exported, tmp_path):
    train = write_rows(tmp_path / "train.parquet", [row("one", "1"), row("two", "2"), row("two", "3")])
    folder = log(tmp_path / "run", {"one": STAYS, "two": STAYS}, gts=None)
    assert [each["reward_model"]["ground_truth"] for each in exported(folder, train)] == ["1"]
    (run,) = report(folder, "--data", train)
    assert "1 of 2 training prompts have the text of several rows" in run["notes"][0]
    assert [each.get("gold") for each in listed(tmp_path)] == ["1", None]


def listed(tmp_path, run=0):
    """The rows of the page's table."""
    return data_in(tmp_path / "report.html")[run]["rows"]


def test_a_list_as_ground_truth_tells_rows_with_one_text_apart(exported, tmp_path):
    train = write_rows(tmp_path / "train.parquet", [row("Sort", ["a"]), row("Sort", ["b"])])
    rows = exported(log(tmp_path / "run", {"Sort": STAYS}, gts=["b"]), train)
    assert [each["reward_model"]["ground_truth"] for each in rows] == [["b"]]


@pytest.mark.parametrize("has_data", [True, False])
def test_midnight_makes_no_new_prompts(report, has_data):
    folder = INPUTS / "dated_template_dumps"
    (run,) = report(folder, *(["--data", folder / "train.parquet"] if has_data else []))
    assert (run["forgotten"], run["prompts"], run["no_verdict"]) == (4, 24, None)


@pytest.mark.parametrize("has_data", [True, False])
def test_a_run_of_many_days_keeps_its_prompts_stages_and_responses(report, data, tmp_path, has_data):
    def template(text, step):  # midnight falls within every other step
        return dated(text, (step + text.endswith("1?")) // 2 + 1)

    right = {f"What follows the date {day} May 2020, part {day % 2}?": [*STAYS, None, None] for day in range(1, 9)}
    fallen = next(iter(right))
    right[fallen] = [*FALLS, None, None]
    right |= {f"Later {number}?": [None] * 4 + [8, 8] for number in range(4)}
    log(tmp_path / "run" / "rollouts", right, template)
    log(tmp_path / "run" / "val", {"Held out?": FALLS, "Held out 1?": STAYS}, template)
    (run,) = report(tmp_path / "run", *(["--data", data(right)] if has_data else []))
    assert (run["forgotten"], run["prompts"], run["stage_starts"], run["no_verdict"]) == (1, 12, [5], None)
    assert (run["held_out"][0]["forgotten"], run["held_out"][0]["prompts"]) == (1, 2)
    (shown,) = (each for each in listed(tmp_path) if fallen in each["text"])
    assert [response["text"] for response in shown["responses"].values()] == [f"{fallen} at 3", f"{fallen} at 4"]


def test_a_date_in_the_question_is_the_questions(report, tmp_path):
    right = {f"Is the date {day} May 2020 past?": STAYS for day in range(1, 9)}
    assert report(log(tmp_path / "run", right))[0]["prompts"] == 8


@pytest.mark.parametrize("has_data", [True, False])
def test_a_history_borrows_the_responses_of_every_day(report, tmp_path, has_data):
    right = {"1*3": FALLS, "11*3": STAYS, "Count. " * 80 + "1\n2": FALLS, "Count. " * 80 + "2\n1": STAYS}
    rows = {text: row(text) for text in right}
    write_history(tmp_path / "run", right, rows)
    log(tmp_path / "run" / "rollouts", right, dated)
    report(tmp_path / "run", *(["--data", write_rows(tmp_path / "train.parquet", rows.values())] if has_data else []))
    shown = {each["key"]: each["responses"]["after"]["text"] for each in listed(tmp_path)}
    assert shown == {identify(rows[text]).key: f"{text} at 4" for text in right}


@pytest.mark.parametrize("in_the_rows", [True, False])
def test_runs_with_different_system_prompts_ask_for_data_and_then_compare(report, data, tmp_path, in_the_rows):
    right = {"1*3": FALLS, "5*7": STAYS}
    files = [] if in_the_rows else [data(right)]
    for name in ("Be brief.", "Be kind."):
        log(tmp_path / name, right, lambda text, _, name=name: f"system\n{name}\n{chatml(text)}")
        if in_the_rows:
            system = {"role": "system", "content": name}
            rows = [each | {"prompt": [system, *each["prompt"]]} for each in map(row, right)]
            files.append(write_rows(tmp_path / f"{name}parquet", rows))
    folders = [tmp_path / "Be brief.", tmp_path / "Be kind."]
    for run in report(*folders):
        assert "None of this run's prompts matched" in run["notes"][0] and "--data" in run["notes"][0]
    runs = report(*folders, "--data", *files)
    assert "None of" not in json.dumps([run["notes"] for run in runs])
    assert [each["key"] for each in listed(tmp_path, 0)] == [each["key"] for each in listed(tmp_path, 1)]


def test_a_question_in_two_sources_is_named_and_imported_for_both(report, data, imported, tmp_path):
    folder = log(tmp_path / "run", {"shared": STAYS, "a": FALLS, "b": FALLS})
    files = [data(["shared", source], source, source=source) for source in "ab"]
    (note,) = report(folder, "--data", *files)[0]["notes"]
    assert "in several sources" in note and "1 under 'a' and not 'b'" in note
    bank, chats, _ = imported(folder, *files)
    assert [bank.mean(identify(row("shared", source=source, index=0)).key) for source in "ab"] == [1, 1]
    assert [chat["data_source"] for chat in chats if chat["messages"][0]["content"] == "shared"] == ["a", "b"]


@pytest.mark.parametrize("held_out", [["shared"], ["shared", "other"]])
def test_a_question_in_training_and_validation_counts_for_the_source_of_each(report, data, tmp_path, held_out):
    log(tmp_path / "run" / "rollouts", {"shared": STAYS, "own": STAYS})
    log(tmp_path / "run" / "val", dict.fromkeys(held_out, STAYS))
    files = [data(held_out, "val", source="test"), data(["shared", "own"], source="sums")]
    (run,) = report(tmp_path / "run", "--data", *files)
    assert [[each["source"] for each in part["sources"]] for part in (run, *run["held_out"])] == [["sums"], ["test"]]
    assert "1 under 'sums' and not 'test'" in run["notes"][0]


@pytest.mark.parametrize("singles", [0, 5])
def test_repeated_rows_are_copies_and_not_pictures(report, data, imported, tmp_path, singles):
    texts = ["again", "again", *map(str, range(singles))]
    for step in (1, 2, 3, 4):
        rows = []
        for group, text in enumerate(texts):
            said = {"input": chatml(text), "output": "so", "gts": "4", "score": int(step < 4 or text != "again")}
            rows += [said | {"uid": f"g{group}_{sample}_0"} for sample in range(8)]
        write_dump(tmp_path / "run", step, rows)
    (run,) = report(tmp_path / "run")
    assert run["pooled"] == 1
    assert "copies of one row, or differ in something" in run["notes"][0] if singles else run["no_verdict"]
    (run,) = report(tmp_path / "run", "--data", data(texts))
    assert (run["pooled"], run["forgotten"], run["no_verdict"], run["notes"]) == (0, 1, None, [])
    bank, _, said = imported(tmp_path / "run", data(texts))
    assert len(bank) == len(texts) and "image" not in said


def test_rows_that_differ_in_a_picture_are_named_and_not_imported(report, imported, tmp_path):
    rows = [row(text) | {"images": [{"image": name}]} for text, name in (("dial", "a"), ("dial", "b"), ("bar", "c"))]
    train = write_rows(tmp_path / "train.parquet", [*rows, row("plain")])
    folder = log(tmp_path / "run", {"dial": STAYS, "bar": STAYS, "plain": STAYS})
    assert "1 training prompts each stand for several rows" in report(folder, "--data", train)[0]["notes"][0]
    bank, _, said = imported(folder, train)
    assert len(bank) == 2 and "2 prompts in --data share their text with others that differ in an image" in said


def protected_in_validation(folder, *files):
    held_out = read_runs([RunFiles.find(folder)], data=DataFiles(files))[0].sets[1]
    return held_out.prompts.protected.tolist()


def test_a_held_out_prompt_that_is_like_a_protected_one_is_another(tmp_path):
    write_history(tmp_path, {"new": STAYS, "1\n2": STAYS, "3+4=": STAYS}, protected=["1\n2", "3+4="])
    write_dumps(tmp_path / "val", dict.fromkeys(["2\n1", "3+4=\nNow double it.", "1\n2"], STAYS))
    assert protected_in_validation(tmp_path) == [False, False, True]


@pytest.mark.parametrize("names_protected_file", [True, False])
def test_a_protected_question_is_known_under_another_system_prompt(data, tmp_path, names_protected_file):
    write_history(tmp_path, {"new": STAYS, "3+4=": STAYS}, protected=["3+4="])
    log(tmp_path / "val", {"13+4=": STAYS, "3+4=": STAYS}, gts="7")
    files = [data(["13+4=", "3+4="], "held_out", truth="7", source="sums")]
    if names_protected_file:
        files.append(write_rows(tmp_path / "old.parquet", [data_row("3+4=")]))
    assert protected_in_validation(tmp_path, *files) == [False, True]


def test_a_transcript_is_no_prompts_twin(tmp_path):
    key = write_history(tmp_path, {"new": STAYS})["new"]
    chat = PromptIdentity(transcript_key("chats", "abc", 0), "chats", None, "Say hello.\nHello.")
    prompts = PromptList({key: identify(data_row("new")), chat.key: chat}, [key], [chat.key])
    history = History(tmp_path / "with_chat")
    history.begin(prompts, [])
    history.flush(0)
    listing = "prompt_history/_prompts.parquet"
    (tmp_path / "with_chat" / listing).replace(tmp_path / listing)
    log(tmp_path / "val", {chat.preview: STAYS})
    assert protected_in_validation(tmp_path) == [False]


def test_an_export_has_every_training_row_of_a_question_and_no_row_of_validation(data, exported, tmp_path):
    log(tmp_path / "run" / "rollouts", {"shared": STAYS, "a": [0] * 4, "b": [0] * 4})
    log(tmp_path / "run" / "val", {"shared": STAYS})
    files = [data(["shared"], "val", source="test"), *(data(["shared", name], name, source=name) for name in "ab")]
    assert [each["data_source"] for each in exported(tmp_path / "run", *files)] == ["a", "b"]


def test_copies_lift_no_doubt_about_the_scores(report, data, tmp_path):
    said = {"input": chatml("again"), "gts": "4"}
    write_dump(tmp_path / "run", 1, [said | {"score": 0.9, "uid": f"g{group}_0_0"} for group in range(2)])
    assert "--success_threshold" in report(tmp_path / "run", "--data", data(["again"] * 2))[0]["no_verdict"]


def test_a_number_in_a_table_is_the_row_with_that_index(report, data, tmp_path):
    counts = [{"prompt": index, "step": 1, "successes": 8, "count": 8} for index in range(3)]
    files = [data(["zero", "one"]), data(["nought"], "more")]
    (run,) = report(write_rows(tmp_path / "run.parquet", counts), "--data", *files)
    shown = sorted((each["text"], each.get("gold")) for each in listed(tmp_path))
    assert shown == [("0", None), ("2", None), ("one", "4")]
    assert "1 of 3 training prompts are in none" in run["notes"][0]
    assert "1 of 3 training prompts have a number that is the extra_info.index of several" in run["notes"][1]


def test_a_table_that_names_the_sources_counts_a_question_in_each(report, data, tmp_path):
    counts = [{"prompt": "shared", "data_source": name, "step": 1, "successes": 8, "count": 8} for name in "ab"]
    files = [data(["shared"], name, source=name) for name in "ab"]
    (run,) = report(write_rows(tmp_path / "run.parquet", counts), "--data", *files)
    assert ([each["source"] for each in run["sources"]], run["notes"]) == (["a", "b"], [])
