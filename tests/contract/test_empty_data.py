"""`import` and `report` name a `--data` file that holds nothing."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.reports import write_dumps
from support.scripted import row, write_rows


@pytest.mark.parametrize("command", ["import", "report"])
@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("empty.jsonl", "", "has no rows"),
        ("empty.jsonl", "\n\n", "has no rows"),
        ("empty.json", "", "has no rows"),
        ("empty.json", "[]", "has no rows"),
        ("empty.parquet", "", "0 bytes"),
        ("empty.parquet", None, "has no rows"),
    ],
)
def test_an_empty_file_is_named_even_beside_a_full_one(cli, tmp_path, command, name, content, cause):
    write_dumps(tmp_path / "run", {"2+2=": [1, 1]})
    rows = [row("2+2=", "4")]
    full = write_rows(tmp_path / "full.parquet", rows)
    empty = tmp_path / name
    if content is None:
        pq.write_table(pa.Table.from_pylist(rows).slice(0, 0), empty)
    else:
        empty.write_text(content)
    output = tmp_path / ("memory" if command == "import" else "report.html")
    status, _, error = cli(command, tmp_path / "run", "--data", full, empty, "--output", output)
    assert status == 2 and str(empty) in error and cause in error
    assert not output.exists()
