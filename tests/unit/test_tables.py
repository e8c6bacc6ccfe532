"""The table reader gives back every row that a standard writer saved, or names the line that it cannot read."""

import csv
import io
import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from retain_grpo import RetainError
from retain_grpo.tables import rows as tables
from retain_grpo.tables.rows import read_rows
from retain_grpo.util.literals import structure_in
from support.paths import INPUTS

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]

texts = st.text("ab 1,;\t|\"'\\\né∑😀", min_size=1, max_size=12).map(lambda text: f"{text}x".strip())
pairs = st.lists(st.tuples(texts, texts), min_size=1, max_size=5)


def read(path):
    rows = read_rows(path, lambda names: {"problem", "answer"} <= set(names))
    return [(row["problem"], row["answer"]) for _, row in rows]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tables")


@given(
    pairs,
    st.sampled_from(",;\t|"),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(ENCODINGS),
)
def test_what_the_csv_module_writes_is_read_back(folder, rows, delimiter, newline, quoting, encoding):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=newline, quoting=quoting).writerows(
        [("problem", "answer"), *rows]
    )
    (folder / "a.csv").write_bytes(text.getvalue().encode(encoding))
    assert read(folder / "a.csv") == rows


@given(
    pairs,
    st.sampled_from(["columns", "records", "index", "split", "table", "lines", "lists"]),
    st.sampled_from(ENCODINGS),
)
def test_every_layout_of_pandas_json_is_read_back(folder, rows, layout, encoding):
    frame = pd.DataFrame(rows, columns=["problem", "answer"])
    if layout == "lists":
        text = json.dumps(frame.to_dict("list"), indent=1)
    else:
        text = frame.to_json(orient=layout.replace("lines", "records"), lines=layout == "lines", force_ascii=False)
    (folder / "a.json").write_bytes(text.encode(encoding))
    assert read(folder / "a.json") == rows


@given(st.lists(st.sampled_from(["q", '"q', 'q"', 'a "b" c', '"a" b']), min_size=1, max_size=5), st.sampled_from(",\t"))
def test_stray_quotes_never_cost_a_row(folder, questions, delimiter):
    lines = [f"{question}{delimiter}{number}" for number, question in enumerate(questions)]
    (folder / "a.csv").write_text("\n".join([f"problem{delimiter}answer", *lines]))
    try:
        assert read(folder / "a.csv") == [(question, str(number)) for number, question in enumerate(questions)]
    except RetainError as error:
        named_line = int(str(error).partition(", line ")[2].partition(",")[0])
        assert questions[named_line - 2].startswith('"')


@pytest.mark.parametrize("name", ["stray_quote.tsv", "open_quote.csv"])
def test_an_open_quote_is_refused_with_its_line(name):
    with pytest.raises(RetainError, match="line 2, has a quotation mark"):
        read(INPUTS / name)


@given(st.lists(texts, min_size=1, max_size=4))
def test_a_list_in_a_cell_is_a_list_however_it_was_printed(items):
    for printed in (str(items), json.dumps(items), str(np.array(items, dtype=object))):
        assert structure_in(printed) == items


def test_a_cell_is_never_run(tmp_path):
    cell = f"['a', open({str(tmp_path / 'made')!r}, 'w')]"
    assert structure_in(cell) == cell
    assert not (tmp_path / "made").exists()


def test_the_line_of_a_bad_byte_is_named_far_into_a_file(tmp_path):
    (tmp_path / "a.csv").write_bytes(b"problem,answer\n" + b"q,1\n" * 9000 + b"caf\xe9,2\n")
    with pytest.raises(RetainError, match="line 9002, is not UTF-8"):
        read(tmp_path / "a.csv")


@pytest.mark.parametrize("depth", [201, 600, 100_000])
def test_nesting_is_read_up_to_the_limit_and_refused_past_it(tmp_path, depth):
    def write(lists):
        (tmp_path / "a.jsonl").write_text(f'{{"problem": {"[" * lists}{"]" * lists}, "answer": "1"}}')
        return tmp_path / "a.jsonl"

    assert len(read(write(199))) == 1
    with pytest.raises(RetainError, match="line 1, is not valid JSON: recursion limit exceeded"):
        read(write(depth))


def test_a_line_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_LINE_CHARACTERS", 1000)
    (tmp_path / "a.csv").write_text(f"problem,answer\n{'x' * 997},1\n{'x' * 998},1\n")
    with pytest.raises(RetainError, match="line 3, is longer than the limit of 1,000"):
        read(tmp_path / "a.csv")
