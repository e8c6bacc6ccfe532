"""The page's first screen: a sentence for each run, the picture that shows the worst, and the advice."""

import shlex

import pyarrow.parquet as pq
import pytest

from retain_grpo.report.page import write_report
from support.pages import curves, export, legend, opened
from support.paths import INPUTS
from support.reports import data_row, write_dumps, write_history
from support.scripted import write_rows

SUMS = [f"sum {number}" for number in range(40)]
WORDS = [f"word {number}" for number in range(80)]
ROWS = {text: data_row(text, "sums" if text in SUMS else "words") for text in SUMS + WORDS}


def varied(texts, right):
    """The same mean for all, with every other prompt one above it and the others one below."""
    return {text: [count + (-1) ** number for count in right] for number, text in enumerate(texts)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Two runs that learn words. The one that is named last loses the sums, which only validation shows."""
    folder = tmp_path_factory.mktemp("runs")
    for name, sums in (("steady", [7, 7, 7]), ("forgetful", [7, 4, 2])):
        write_dumps(folder / name / "rollouts", varied(WORDS, [2, 4, 6]))
        write_dumps(folder / name / "validation", varied(SUMS, sums) | varied(WORDS, [1, 4, 7]), validation=True)
    data = write_rows(folder / "train.parquet", ROWS.values())
    write_report([folder / "steady", folder / "forgetful"], folder / "report.html", [data])
    return folder


@pytest.fixture(scope="module")
def page(folder):
    with opened(folder / "report.html") as (page, faults):
        yield page
        assert not faults


@pytest.fixture
def page_of(page, tmp_path):
    """Opens the page of some run folders, in another tab of the same browser."""
    tab = page.context.browser.new_page()
    faults = []
    tab.on("pageerror", faults.append)

    def open_runs(*folders):
        write_report(folders, tmp_path / "report.html")
        tab.goto((tmp_path / "report.html").as_uri())
        tab.wait_for_selector("body.drawn")
        return tab

    yield open_runs
    tab.close()
    assert not faults


def test_the_worst_run_comes_first_and_is_selected(page):
    assert page.locator(".verdict b").all_text_contents() == ["forgetful", "steady"]
    assert page.text_content(".verdict span") == "'sums' fell from 88% to 25% in validation."
    assert page.input_value("#run") == page.input_value("#detailed-run") == "1"
    assert page.get_attribute("section:visible", "data-run") == "1"


def test_the_picture_shows_the_source_that_fell_in_every_run(page):
    assert page.text_content("[data-chart=verdict] b") == "The pass rate of 'sums' in validation."
    assert legend(page, "verdict") == ["forgetful: 88% → 25%", "steady: 88% → 88%"]
    assert curves(page, "verdict") == [[[1, 2, 3], [7 / 8, 4 / 8, 2 / 8]], [[1, 2, 3], [7 / 8] * 3]]


def test_the_sentences_the_picture_and_the_advice_fit_the_first_screen_in_that_order(page):
    page.evaluate("scrollTo(0, 0)")
    boxes = [page.locator(part).last.bounding_box() for part in (".verdict", "[data-chart=verdict]", "#advice")]
    tops = [box["y"] for box in boxes]
    bottom = max(box["y"] + box["height"] for box in boxes)
    assert tops[0] < tops[1] and bottom <= min(800, page.locator("#overview").bounding_box()["y"])
    assert "protect_files" in page.text_content("#advice")


def test_the_command_at_the_foot_exports_training_rows_and_nothing_else(page, folder, cli, monkeypatch):
    # The word is sampled in validation too, so its key alone would not tell the rows apart.
    monkeypatch.chdir(folder)
    command = shlex.split(page.text_content("#joining code").replace("RUN_DIR", "forgetful"))[1:]
    before = (folder / "report.html").read_bytes()
    page.fill("#search", "word 79")
    page.select_option("#set", "validation")
    export(page, folder / "prompts.csv")
    assert cli(*command)[0] == 2 and not (folder / "chosen.parquet").exists()

    page.select_option("#set", "")
    page.fill("#search", "39")
    assert page.text_content("#shown") == "1 to 3 of 3"
    export(page, folder / "prompts.csv")
    assert cli(*command)[0] == 0
    assert pq.read_table(folder / "chosen.parquet").to_pylist() == [ROWS["word 39"]]
    assert (folder / "report.html").read_bytes() == before


def test_prompts_that_fell_under_a_rising_mean_are_drawn_apart_and_counted_once(page_of, tmp_path):
    runs = [
        write_dumps(tmp_path / name, varied(WORDS, [2, 4, 6]) | dict.fromkeys(SUMS[:10], (8, 8, last)))
        for name, last in (("steady", 8), ("forgetful", 0))
    ]
    page = page_of(*runs)
    assert legend(page, "verdict") == [
        "forgetful, these prompts: 100% → 0%",
        "forgetful, the rest: 25% → 75%",
        "steady, these prompts: 100% → 100%",
        "steady, the rest: 25% → 75%",
    ]
    assert [rates for _, rates in curves(page, "verdict")[:2]] == [[1, 1, 0], [0.25, 0.5, 0.75]]
    heads = page.locator("#overview th").all_text_contents()
    cells = dict(zip(heads, page.locator("#overview tr").nth(1).locator("td").all_text_contents(), strict=True))
    assert cells["Forgotten"].startswith("10 (10 to ") and "10 of 90" in page.text_content(".verdict")


def test_the_picture_of_a_run_in_pairs_runs_between_the_rates_of_its_sentence(page_of, tmp_path):
    # Half of the prompts are drawn at the odd steps, and are the easier. The first step alone would start at 50%.
    easier = [count for right in [1] * 4 + [2] * 4 for count in (right, None)]
    harder = [count for right in [0, 0, 0, 1, 1, 1, 1, 1] for count in (None, right)]
    page = page_of(write_dumps(tmp_path / "run", dict.fromkeys(WORDS[:40], easier) | dict.fromkeys(SUMS, harder), n=2))
    assert "from 25% to 75%" in page.text_content(".verdict")
    ((steps, rates),) = curves(page, "verdict")
    assert (steps[0], steps[-1], rates[0], rates[-1]) == (1, 16, 1 / 4, 3 / 4)
    assert "no signal" not in page.inner_text("body"), "tied pairs are not waste"


def test_a_protected_source_that_fell_is_drawn_from_the_samples_that_its_sentence_rests_on(page_of, tmp_path):
    right = varied(WORDS, [2, 4, 6]) | {text: [8, None, number % 3] for number, text in enumerate(SUMS[:30])}
    write_history(tmp_path / "run", right, protected=SUMS[:30])  # all of one source
    page = page_of(tmp_path / "run", write_dumps(tmp_path / "<other>", {"a": [8]}))
    assert page.text_content("[data-chart=verdict] figcaption").endswith(" <other> has no samples to compare.")
    assert "'sums' fell from 100% to 12%" in page.text_content(".verdict")
    assert curves(page, "verdict") == [[[1, 3], [1, 1 / 8]]]
    assert page.is_visible("[data-chart=signal]") and page.is_visible(".waste")


def test_a_run_that_saw_each_prompt_once_shows_each_steps_pass_rate(page_of, tmp_path):
    page = page_of(write_dumps(tmp_path / "run", {"a": [2, None], "b": [None, 6]}))
    assert curves(page, "verdict") == [[[1, 2], [0.25, 0.75]]]
    assert page.text_content("#overview td:nth-child(4)") == "?" and page.is_hidden("#run")


def test_rates_that_support_no_verdict_are_not_drawn_as_a_fall(page_of):
    page = page_of(INPUTS / "partial_credit_dump")
    assert "No verdict" in page.text_content(".verdict") and page.is_hidden("[data-chart=verdict]")
