"""The report of runs as people really have them: shaped rewards, pictures, odd folders and private data."""

import pytest

from support.reports import RIGHT, data_row, write_dump, write_dumps, write_history
from support.scripted import write_rows


@pytest.mark.parametrize("write_run", [write_dumps, write_history])
def test_the_page_holds_no_column_that_it_does_not_show(report, tmp_path, write_run):
    private = {"extra_info": {"author": "CONFIDENTIAL"}, "notes": "CONFIDENTIAL"}
    data = write_rows(tmp_path / "train.parquet", [data_row(text) | private for text in RIGHT])
    write_run(tmp_path / "run", RIGHT)
    (run,) = report(tmp_path / "run", "--data", data)
    assert (run["forgotten"], run["notes"]) == (2, [])
    assert "CONFIDENTIAL" not in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_the_page_does_not_say_where_the_runs_lie(report, tmp_path):
    first = write_dumps(tmp_path / "CONFIDENTIAL home" / "grpo", RIGHT)
    with (first / "2.jsonl").open("a") as stream:
        stream.write("cut sho")
    second = tmp_path / "CONFIDENTIAL disk" / "watched"
    write_history(second, RIGHT)
    (second / "prompt_history" / "_prompts.parquet").unlink()
    held_out = [tmp_path / "CONFIDENTIAL dumps" / name for name in "ab"]
    write_dumps(held_out[0], RIGHT, validation=True)
    write_dump(held_out[1], 0, [])

    runs = report(first, second, "--validation_data_dir", *held_out)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "CONFIDENTIAL" not in page and tmp_path.name not in page
    assert " grpo/2.jsonl, line 41" in page and " watched/prompt_history/_prompts.parquet" in page
    assert str(first / "2.jsonl") in runs[0]["notes"][0], "the terminal still gives the whole path"


def test_runs_are_named_by_as_much_of_their_path_as_tells_them_apart(report, tmp_path):
    folders = [write_dumps(tmp_path / name / "rollouts", {"a": [8]}) for name in ("home/lr1", "disk/lr2")]
    assert [run["name"] for run in report(*folders)] == ["lr1/rollouts", "lr2/rollouts"]
