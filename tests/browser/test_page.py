"""Drives the report in headless Chromium, as its reader would."""

import csv
import re

import pytest
from playwright.sync_api import Page

from retain_grpo.cli.main import main
from support.pages import choices, clear_filters, close_prompt, column, curves, export, legend, opened
from support.reports import (
    FORMULA,
    HOSTILE_SOURCE,
    RIGHT,
    ROWS,
    SCRIPT,
    rendered,
    write_dumps,
    write_history,
)
from support.scripted import write_rows

HOSTILE_NAME = "<img src=x> & co"


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    """A page of two runs, and everything that went wrong in it so far."""
    folder = tmp_path_factory.mktemp("runs")
    plain = folder / HOSTILE_NAME
    write_dumps(plain / "rollouts", RIGHT)
    write_dumps(plain / "validation", {f"held out {number}": [4, None, 6] for number in range(30)}, validation=True)
    right = {"trained": [2, 4, 6], "kept": [8, None, None], SCRIPT: [0, None, None]}
    slips = {2: {"kept": 0.25}}
    write_history(folder / "anchored", right, ROWS, ["kept", SCRIPT], slips, intervals={"trained": 2})
    data = write_rows(folder / "train.parquet", ROWS.values())
    output = folder / "report.html"
    assert main(list(map(str, ["report", plain, folder / "anchored", "--data", data, "--output", output]))) == 0

    with opened(output) as tab:
        yield tab


@pytest.fixture
def page(tab):
    page, faults = tab
    clear_filters(page)
    page.select_option("#run", "0")
    yield page
    assert not faults
    assert page.locator("img, svg a, b:text-is('right')").count() == 0, "a user's text became markup"


def test_the_verdict_comes_first_and_the_charts_follow(page):
    assert page.text_content("h1 + .verdict").startswith(f"{HOSTILE_NAME} At least 2 of 5 training prompts")
    assert legend(page, "verdict")[0] == f"{HOSTILE_NAME}, these prompts: 100% → 0%"
    assert legend(page, "training") == [HOSTILE_NAME, "anchored"]
    assert legend(page, "sources") == ["sums", HOSTILE_SOURCE]
    assert page.is_hidden("[data-chart=slip]")
    page.select_option("#axis", "rollouts")
    assert curves(page, "validation") == [[[40, 120], [0.5, 0.75]]]


def test_search_filter_sort_and_turn(page):
    assert page.text_content("#shown") == "1 to 20 of 35"
    page.click("#next")
    assert len(column(page, 1)) == 15
    page.fill("#search", "ONERROR </script>")
    assert column(page, 1) == [SCRIPT]
    page.fill("#search", "(.*")
    assert page.text_content("#shown") == "No prompt matches."
    page.fill("#search", "")
    page.select_option("#set", "training")
    page.select_option("#source", "sums")
    page.click("#prompts th:has-text('After')")
    assert column(page, 6) == ["0%", "0%", "75%", "100%"]
    page.click("#prompts th:has-text('After')")
    assert column(page, 1)[:2] == ["dips", "noisy"]
    page.select_option("#tag", "recovered")
    assert column(page, 1) == ["dips"]


def test_a_filter_counts_what_the_others_and_the_search_leave(page):
    assert choices(page, "set") == ["training (5)", "validation (30)"]
    page.select_option("#tag", "forgotten")
    assert choices(page, "set") == ["training (2)", "validation (0)"]
    assert "recovered (1)" in choices(page, "tag"), "its own choice does not narrow a filter"
    page.fill("#search", "hyperlink")
    assert choices(page, "set") == ["training (1)", "validation (0)"]
    assert {"forgotten (1)", "recovered (0)"} < set(choices(page, "tag"))


def test_a_prompt_opens_to_its_history_and_responses(page):
    page.select_option("#tag", "late")
    page.press("#prompts td button", "Enter")
    assert page.text_content("#prompt-title").startswith("40 of 40 right at steps 1 to 5, then 0 of 8 right at step 6")
    assert page.locator("#prompt pre").all_text_contents() == [rendered(SCRIPT), "7", "<b>right at 5", "-wrong at 6"]
    assert page.eval_on_selector("#prompt .plot", "plot => plot.data[0].y") == [1, 1, 1, 1, 1, 0]
    close_prompt(page)
    assert page.is_hidden("#prompt")


def exported_rows(page, folder):
    with export(page, folder / "prompts.csv").open(encoding="utf-8-sig", newline="") as stream:
        return list(csv.DictReader(stream))


def test_a_recovered_prompt_shows_that_it_came_back(page, tmp_path):
    page.fill("#search", "dips")
    assert [column(page, number) for number in (4, 5, 6)] == [["recovered from 0%"], ["100%"], ["100%"]]
    (row,) = exported_rows(page, tmp_path)
    assert [row[name] for name in ("before", "dip", "after")] == ["1", "0", "1"]
    assert (row["response_in_dip"], row["response_after"]) == ("'-wrong at 4", "<b>right at 6")
    page.click("#prompts td button")
    title = page.text_content("#prompt-title")
    assert "then 0 of 16 right at steps 3 to 4, then back to 16 of 16 right at steps 5 to 6" in title
    assert page.locator("#prompt-runs pre").all_text_contents() == ["<b>right at 2", "-wrong at 4", "<b>right at 6"]
    close_prompt(page)


def test_exports(page, tmp_path):
    page.select_option("#tag", "forgotten")
    rows = exported_rows(page, tmp_path)
    assert [row["prompt"] for row in rows] == [rendered(FORMULA), rendered(SCRIPT)]
    assert [row["response_after"] for row in rows] == ["'-wrong at 6"] * 2
    assert (rows[0]["before"], rows[0]["after"], rows[0]["verdict"]) == ("1", "0", "forgotten; sudden")
    for formula in ("=1+1", " +1", "@SUM(A1)", "\t=1"):
        assert page.evaluate("csvCell", formula) == f'"\'{formula}"'


def test_protected_prompts_on_a_phone(page):
    page.set_viewport_size({"width": 375, "height": 700})
    page.select_option("#run", "1")
    assert legend(page, "slip") == ["sums (protected)"] and page.is_visible(".rests")
    page.select_option("#tag", "unanchored")
    assert column(page, 1) == [SCRIPT]
    page.wait_for_function("() => document.documentElement.scrollWidth <= 375")
    page.set_viewport_size({"width": 1280, "height": 800})


def test_on_a_phone_a_row_shows_its_set(page):
    page.set_viewport_size({"width": 375, "height": 700})
    page.fill("#search", "held out 17")
    assert page.is_visible("#prompts td:text-is('validation')")
    page.set_viewport_size({"width": 1280, "height": 800})


def test_the_table_has_a_selector_of_runs_beside_it_that_stays_in_place(page):
    page.eval_on_selector("#run", "selector => selector.scrollIntoView({block: 'end'})")
    before = page.locator("#run").bounding_box()["y"]
    assert 0 < page.locator("#prompts").bounding_box()["y"] - before < 200
    page.select_option("#run", "1")
    assert page.locator("#run").bounding_box()["y"] == pytest.approx(before, abs=1)
    assert page.input_value("#detailed-run") == "1" and len(column(page, 1)) == 3
    page.select_option("#detailed-run", "0")
    assert page.input_value("#run") == "0" and "dips" in column(page, 1)


def test_a_table_that_is_wider_than_the_screen_says_so(page):
    hint = "() => getComputedStyle(document.querySelector('#overview').parentElement, '::before').content"
    page.set_viewport_size({"width": 375, "height": 700})
    page.wait_for_function(f"() => ({hint})().includes('Scroll sideways')")
    page.set_viewport_size({"width": 1280, "height": 800})
    page.wait_for_function(f"() => ({hint})() === 'none'")


def test_the_dark_theme_reaches_the_page_and_its_charts(page):
    page.emulate_media(color_scheme="dark")
    page.wait_for_function("() => document.querySelector('[data-chart=map] .plot').layout.plot_bgcolor !== 'white'")
    style = page.evaluate("() => ({ ...getComputedStyle(document.body) })")
    paper, text = (list(map(int, re.findall(r"\d+", style[name]))) for name in ("backgroundColor", "color"))
    assert max(paper) < 50 and min(text) > 200
    page.emulate_media(color_scheme="light")


def test_a_protected_prompt_that_was_not_sampled_again_shows_no_later_rate(page):
    assert "were not sampled again" in page.locator(".protection").first.text_content()
    page.select_option("#run", "1")
    assert "?100.0%not sampled again" in page.text_content("[data-run='1'] .sources")
    page.fill("#search", "kept")
    assert (column(page, 5), column(page, 6)) == (["100%"], [""])
    page.click("#prompts td button")
    assert page.text_content("#prompt-title").startswith("8 of 8 right at step 1, then not sampled again")
    assert "These files hold no responses" in page.text_content("#prompt-runs")
    close_prompt(page)


def test_back_closes_a_prompt_and_stays_on_the_page(page):
    address = page.url
    page.fill("#search", "dips")
    page.click("#prompts td button")
    page.go_back()
    assert page.url == address and page.is_hidden("#prompt") and column(page, 1) == ["dips"]
    page.go_forward()
    assert page.is_visible("#prompt")
    close_prompt(page)


@pytest.mark.parametrize("leave", [lambda page: page.click("#prompt button:text-is('Close')"), Page.reload])
def test_a_prompt_that_was_left_leaves_no_step_for_back(page, leave):
    page.click("#prompts td button")
    leave(page)
    page.wait_for_function("() => !history.state")
    page.go_back()
    assert page.url == "about:blank"
    page.go_forward()
    page.wait_for_selector("body.drawn")


def test_an_open_prompts_chart_follows_the_theme(page):
    paper = "document.querySelector('#prompt .plot').layout.paper_bgcolor"
    page.click("#prompts td button")
    assert page.evaluate(paper) == "white"
    page.emulate_media(color_scheme="dark")
    page.wait_for_function(f"() => {paper} !== 'white'")
    page.emulate_media(color_scheme="light")
    close_prompt(page)
