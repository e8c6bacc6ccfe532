"""Runs on which the page could mislead its reader, or tell them too much."""

import pytest

from retain_grpo.data.keys import PromptIdentity, identify, transcript_key
from retain_grpo.report.page import write_report
from support.pages import choices, clear_filters, column, export, legend, opened
from support.reports import data_row, write_dumps, write_history

COLLAPSES = [f"collapse {number}" for number in range(40)]
KEPT = ["kept", "kept after a dip"]
SOURCES = [f"a source with a long name, number {number}" for number in range(12)]
PLAIN, OTHER, STRANGER = "0", "1", "2"


def write_stranger(folder, monkeypatch):
    """A history of other prompts: of many sources, with copies of one, and with protected transcripts."""
    right = {f"{source}: {number}": [4, None, None] * 4 for source in SOURCES for number in range(3)}
    right |= {"copied": [4] * 12, "CONFIDENTIAL chat": [None] * 12, "CONFIDENTIAL too long": [0] + [None] * 11}
    rows = {text: data_row(text, text.partition(":")[0] if ":" in text else SOURCES[0]) for text in right}
    chats = [text for text in right if text.startswith("CONFIDENTIAL")]

    def identify_chats_too(row):
        text = row["prompt"][-1]["content"]
        if text in chats:
            return PromptIdentity(transcript_key("chats", "digest", chats.index(text)), "chats", None, text)
        return identify(row)

    monkeypatch.setattr("support.reports.identify", identify_chats_too)
    write_history(folder, right, rows, chats, slips={12: {"CONFIDENTIAL chat": 0.25}})
    return folder


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    plain = {text: [5, 5, 5, 5, 5, 0] for text in [*COLLAPSES, *KEPT, "sagged", "seen once"]}
    # The other run lost the same prompts, but had too few visits of half of them to name those.
    other = {text: plain[text] if number % 2 else [None] * 4 + [4, 0] for number, text in enumerate(COLLAPSES)}
    other |= {"kept": [5] * 6, "kept after a dip": [5, 5, 0, 0, 5, 5], "sagged": [5] * 5 + [3]}
    other["seen once"] = [5] + [None] * 5
    runs = [write_dumps(folder / name, right, n=5) for name, right in (("plain", plain), ("other", other))]
    with pytest.MonkeyPatch.context() as monkeypatch:
        runs.append(write_stranger(folder / "stranger", monkeypatch))
    write_report(runs, folder / "page.html")
    return folder / "page.html"


@pytest.fixture(scope="module")
def tab(path):
    with opened(path) as tab:
        yield tab


@pytest.fixture
def page(tab):
    page, faults = tab
    page.select_option("#run", PLAIN)
    clear_filters(page)
    yield page
    assert not faults


def test_only_what_the_other_run_is_shown_to_have_kept_is_listed_as_kept(page):
    assert "forgotten (44)" in choices(page, "tag")
    assert choices(page, "versus") == ["Forgotten here, kept in other (2)", "Forgotten in other, kept here (0)"]
    page.select_option("#versus", f"here {OTHER}")
    assert sorted(column(page, 1)) == KEPT
    page.select_option("#run", OTHER)
    page.select_option("#versus", label="Forgotten in plain, kept here (2)")
    assert sorted(column(page, 1)) == KEPT


def test_runs_with_no_prompt_in_common_are_not_compared(page):
    assert "matched one of stranger," in page.inner_text("#unmatched")
    page.select_option("#versus", f"here {OTHER}")
    page.select_option("#run", STRANGER)
    assert page.is_hidden("#versus") and page.is_visible("#unmatched") and column(page, 1)
    assert "matched one of plain or other," in page.inner_text("#unmatched")
    assert "--data" in page.inner_text("#unmatched")


def test_protected_transcripts_show_as_counts_and_slip_alone(page, path, tmp_path):
    page.select_option("#run", STRANGER)
    assert page.locator("table.protected td").all_text_contents()[:4] == ["chats", "2", "1", "0.250"]
    assert "CONFIDENTIAL" not in path.read_text(encoding="utf-8")
    assert "chats" not in export(page, tmp_path / "prompts.csv").read_text(encoding="utf-8")


def test_a_copied_prompt_does_not_stretch_the_heat_map(page):
    page.select_option("#run", STRANGER)
    assert page.eval_on_selector("[data-chart=map] .plot", "plot => plot.layout.xaxis.range") == [0.5, 4.5]


@pytest.mark.parametrize("width", [375, 1280])
def test_a_long_legend_shows_whole(page, width):
    page.set_viewport_size({"width": width, "height": 800})
    page.select_option("#run", STRANGER)
    assert len(set(legend(page, "sources")) & set(SOURCES)) == 11, "a chart has twelve sources, the protected first"
    figure = page.locator("[data-chart=sources]").bounding_box()
    for entry in page.locator("[data-chart=sources] .legend button").all():
        box = entry.bounding_box()
        assert box["y"] + box["height"] <= figure["y"] + figure["height"] + 1 and box["x"] + box["width"] <= width


def test_a_legend_hides_a_runs_lines_and_a_chart_saves_as_a_picture(page):
    visible = "plot => plot.data.filter(trace => trace.visible !== false).map(trace => trace.name)"
    page.click("[data-chart=training] .legend button:text-is('other')")
    shown = page.eval_on_selector("[data-chart=training] .plot", visible)
    assert shown == ["plain: batch", "plain", "stranger: batch", "stranger"]
    page.click("[data-chart=training] .legend button:text-is('other')")
    assert len(page.eval_on_selector("[data-chart=training] .plot", visible)) == 6
    page.hover("[data-chart=training] .plot")
    with page.expect_download() as started:
        page.click("[data-chart=training] [data-title='Save as a picture']")
    assert started.value.path().read_bytes().startswith(b"\x89PNG")
