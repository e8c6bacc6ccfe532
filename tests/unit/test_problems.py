import json

import pytest

from retain_grpo import RetainError
from retain_grpo.tables.datasets import locate_datasets
from retain_grpo.tables.problem_reader import read_problems
from support.scripted import row, write_rows

EXPECTED = [("Café: 1, or 2?", "2"), ("Half\nof 3", "1.5")]
ROWS = [{"problem": text, "answer": answer} for text, answer in EXPECTED]
JSONL = "\n".join(json.dumps(each, ensure_ascii=False) for each in ROWS)
CSV = 'problem,answer\n"Café: 1, or 2?",2\n"Half\nof 3",1.5\n'


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", JSONL.encode()),
        ("a.JSONL", ("\n" + JSONL.replace("\n", "\r\n\r\n")).encode("utf-8-sig")),
        ("a.jsonl", JSONL.encode("utf-16")),
        ("a.json", JSONL.encode()),
        ("a.jsonl", JSONL.replace("{", '{"data": [], ').encode()),
        ("a.jsonl", json.dumps(ROWS, indent=2).encode()),
        ("a.json", json.dumps({"data": ROWS}).encode()),
        (
            "a.json",
            json.dumps([{"Question": text, "Ground Truth": float(answer)} for text, answer in EXPECTED]).encode(),
        ),
        (
            "a.json",
            json.dumps([{"question": text, "answer": f"So.\n#### {answer}"} for text, answer in EXPECTED]).encode(),
        ),
        (
            "a.json",
            json.dumps(
                [{"problem": text, "solution": rf"$\boxed{{{answer}}}$."} for text, answer in EXPECTED]
            ).encode(),
        ),
        ("a.csv", CSV.encode()),
        ("a.csv", (CSV + ",\n\n").replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.csv", 'sep=;\nMy problems\n\n Problem ; Answer\nCafé: 1, or 2?;2\n"Half\nof 3";1.5'.encode()),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert [(each.text, each.ground_truth) for each in read_problems(tmp_path / name)] == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"problem": "x", "gold": 1}', "line 1: missing a column.*It has: problem, gold"),
        ("a.jsonl", JSONL + '\n{"problem": "x", "ans', "line 3, is not valid JSON"),
        ("a.jsonl", '{"problem": "x", "answer": null}', "answer is empty"),
        ("a.jsonl", "", "no problems"),
        ("a.csv", "problem,answer\nx,(2)", "negative number"),
        ("a.csv", "problem,answer\nx,#DIV/0!", "missing answer"),
        ("a.csv", "problem,answer\nx,1\nTotal,1", "line 3.*row of totals"),
        ("a.csv", "problem;answer\nx;0,75", "line 2.*decimal point"),
        ("a.csv", "problem;answer\nx;1\xc2\xa0250,5", "line 2.*decimal point"),
        ("a.csv", "problem,answer\n1, or 2?,2", "line 2, has more cells"),
        ("a.csv", "problem,answer\nx,1\ncaf\xe9,2", "line 3, is not UTF-8"),
        ("a.parquet", "not parquet", "Cannot read"),
    ],
)
def test_a_file_that_cannot_be_read_safely_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content.replace("é", "e", name != "a.csv").encode("latin-1"))
    with pytest.raises(RetainError, match=message):
        read_problems(tmp_path / name)


def test_30_problems_repeated_32_times_are_30(tmp_path):
    rows = [row(f"q{number % 30}", index=number) for number in range(30 * 32)]
    assert len(read_problems(write_rows(tmp_path / "a.parquet", rows))) == 30


def test_benchmark_names_resolve_under_the_data_folder(tmp_path):
    (tmp_path / "gsm8k").mkdir()
    files = {"gsm8k": tmp_path / "gsm8k" / "test.parquet", "aime2024": tmp_path / "aime24_test.jsonl"}
    for path in files.values():
        path.touch()
    assert locate_datasets(list(files), tmp_path) == files
    with pytest.raises(RetainError, match="--data_dir"):
        locate_datasets(["math500"], tmp_path)
