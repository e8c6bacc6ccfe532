"""Two large runs on one page, as a reader compares them. The page has no room for all their prompts."""

import pyarrow.parquet as pq
import pytest

from retain_grpo.cli.main import main
from support.pages import clear_filters, close_prompt, column, export, legend, opened
from support.reports import data_row, write_dumps
from support.scripted import write_rows

PROMPTS = 12_000
ONLY_PLAIN = [f"lost {number} {'odd' if number % 2 else 'even'}" for number in range(30)]
BOTH = [f"hard {number}" for number in range(5)]
ONLY_ANCHORED = ["new"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    # A slight fall ranks these above a prompt that stayed solved, so they would fill the table.
    others = {f"other {number}": [8, 7] for number in range(PROMPTS - 36)}
    for name, forgotten in (("plain", ONLY_PLAIN + BOTH), ("anchored", ONLY_ANCHORED + BOTH)):
        special = {text: [8, 8, 0] if text in forgotten else [8, 8, 8] for text in ONLY_PLAIN + BOTH + ONLY_ANCHORED}
        write_dumps(folder / name, {text: [None, *right] for text, right in others.items()} | special)
    assert (
        main(list(map(str, ["report", folder / "plain", folder / "anchored", "--output", folder / "page.html"]))) == 0
    )
    return folder


@pytest.fixture(scope="module")
def tab(folder):
    with opened(folder / "page.html") as tab:
        yield tab


@pytest.fixture
def page(tab):
    page, faults = tab
    clear_filters(page)
    page.select_option("#run", "0")
    yield page
    assert not faults


def test_what_one_run_forgot_is_there_in_the_other_with_its_responses(page):
    assert "hold 10,000 of 12,000 prompts" in page.text_content("[data-run='0'] .note")
    page.select_option("#versus", label="Forgotten here, kept in anchored (30)")
    assert page.text_content("#shown") == "1 to 20 of 30"
    page.fill("#search", "lost 17")
    page.click("#prompts td button")
    curves = page.eval_on_selector("#prompt .plot", "plot => plot.data.map(trace => [trace.name, trace.y])")
    assert curves == [["plain", [1, 1, 0]], ["anchored", [1, 1, 1]]]
    assert page.text_content("#prompt .gold") == "7"
    assert page.locator("#prompt-runs pre").all_text_contents() == [
        "<b>right at 2",
        "-wrong at 3",
        "<b>right at 2",
        "<b>right at 3",
    ]
    assert page.locator("#prompt-runs h4").all_text_contents()[1::2] == [
        "After: a wrong response at step 3, with a score of 0",
        "After: a right response at step 3, with a score of 1",
    ]
    close_prompt(page)


def test_switching_runs_keeps_the_filters_and_the_order(page):
    page.select_option("#run", "1")
    assert sorted(column(page, 1)[:6]) == BOTH + ONLY_ANCHORED, "what a run forgot itself comes first"
    page.select_option("#run", "0")
    page.select_option("#tag", "forgotten")
    page.fill("#search", "hard")
    page.click("#prompts th:has-text('Prompt')")
    page.click("#prompts th:has-text('Prompt')")
    page.select_option("#run", "1")
    assert column(page, 1) == BOTH[::-1]
    page.fill("#search", "")
    page.select_option("#versus", label="Forgotten here, kept in plain (1)")
    assert column(page, 1) == ONLY_ANCHORED
    page.select_option("#run", "0")
    assert page.text_content("#shown") == "1 to 20 of 30"
    page.select_option("#tag", "")
    page.select_option("#versus", label="Forgotten in anchored, kept here (1)")
    assert column(page, 1) == ONLY_ANCHORED


def test_the_export_holds_the_rows_that_the_filters_select(page, cli, tmp_path):
    page.select_option("#versus", "here 1")
    page.fill("#search", "odd")
    selection = export(page, tmp_path / "prompts.csv")
    rows = {text: data_row(text) | {"notes": f"on {text}"} for text in [*ONLY_PLAIN, *BOTH, "other 3"]}
    # The page was made with no data, and the shorter run here holds the same prompts.
    run = write_dumps(tmp_path / "run", dict.fromkeys(rows, (8,)))
    data = write_rows(tmp_path / "train.parquet", rows.values())
    outputs = ["--export", tmp_path / "chosen.parquet", "--output", tmp_path / "page.html"]
    assert cli("report", run, "--data", data, "--selection", selection, *outputs)[0] == 0
    assert pq.read_table(tmp_path / "chosen.parquet").to_pylist() == [rows[text] for text in ONLY_PLAIN[1::2]]


def test_next_shows_the_top_of_the_table_and_keeps_the_focus_in_it(page):
    page.set_viewport_size({"width": 1280, "height": 400})
    page.select_option("#versus", "here 1")
    page.press("#next", "Enter")
    assert page.is_disabled("#next")
    assert abs(page.eval_on_selector("#prompts", "table => table.getBoundingClientRect().top")) < 1
    assert page.evaluate("document.activeElement.textContent") == column(page, 1)[0]
    page.set_viewport_size({"width": 1280, "height": 800})


def test_after_back_the_controls_and_the_page_name_the_same_run(page):
    page.select_option("#run", "1")
    page.select_option("#axis", "rollouts")
    page.goto("about:blank")
    page.go_back()
    page.wait_for_selector("body.drawn")
    assert page.get_attribute("section[data-run]:visible", "data-run") == page.input_value("#run")
    drawn_against = page.eval_on_selector("[data-chart=training] .plot", "plot => plot.layout.xaxis.title.text")
    assert ("rollouts" in drawn_against) == (page.input_value("#axis") == "rollouts")
    assert legend(page, "training") == ["plain", "anchored"]
