"""The command of the two-stage benchmark, its tables, and the page that shows them."""

import json
from dataclasses import asdict

import publish_stages
import pytest

from retain_grpo import RetainError
from retain_grpo.bench.stages import tables as summary
from retain_grpo.bench.stages.methods import DEFAULT_SETTINGS
from retain_grpo.bench.stages.results import arms, read_results
from retain_grpo.bench.stages.stage import Recipe
from support.paths import ROOT, SAMPLES

SAMPLE = SAMPLES / "stages_v1.json"


@pytest.fixture
def bench(cli, tiny_model, tmp_path):
    """Later flags override these."""
    small = ["--model_dir", tiny_model, "--pairs", "products_sums", "--seeds", 0, "--steps", 2]
    return lambda *flags: cli("bench", "stages", *small, "--output", tmp_path / "stages.json", *flags)


def test_every_method_starts_from_one_stage_1_and_only_the_results_are_left(bench, tmp_path):
    status, printed, _ = bench()
    results = read_results(tmp_path / "stages.json")
    assert status == 0 and [path.name for path in tmp_path.iterdir()] == ["stages.json"]
    assert [run["method"] for run in results["runs"]] == list(DEFAULT_SETTINGS)
    assert len(results["first_stages"]) == 1
    assert {run["costs"]["rollouts"] for run in results["runs"]} == {2 * 12 * 8}
    assert summary.outcome_table(results, "products_sums").as_markdown() in printed


def test_a_run_measures_only_what_its_work_folder_lacks(bench, tmp_path):
    def measured(*flags):
        status, _, announced = bench("--work", tmp_path / "work", *flags)
        assert status == 0
        return [line.partition(": ")[2].strip() for line in announced.splitlines() if "seed 0" in line]

    assert measured("--methods", "grpo") == ["stage 1", "stage 2, grpo"]
    assert measured("--methods", "grpo", "kl") == ["stage 2, kl {'coefficient': 0.1}"]
    assert measured("--methods", "kl", "kl:coefficient=1") == ["stage 2, kl {'coefficient': 1.0}"]
    labels = list(arms(read_results(tmp_path / "stages.json"), "products_sums"))
    assert labels == ["kl:coefficient=0.1", "kl:coefficient=1"]
    assert measured("--methods", "grpo", "--lr", 1e-3) == ["stage 1", "stage 2, grpo"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--pairs", "sums"], "There is no pair 'sums'"),
        (["--methods", "ppo"], "There is no method 'ppo'"),
        (["--methods", "kl:weight=1"], "It has: coefficient"),
        (["--methods", "anchors:weight=nan"], "weight must be a number above 0"),
        (["--methods", "mixing:share=0.01"], "one stage gets none"),
        (["--methods", "mixing:share=0.99"], "one stage gets none"),
        (["--methods", "kl", "kl:coefficient=0.1"], "names kl twice"),
        (["--seeds", -1], "--seeds must be"),
        (["--steps", 0], "--steps must be"),
        (["--model_dir", "./absent"], "does not exist"),
    ],
)
def test_bad_input_is_refused_before_any_work(bench, tmp_path, flags, message):
    status, _, error = bench(*flags)
    assert status == 2 and message in error
    assert not list(tmp_path.iterdir())


def test_the_benchmark_through_main_ppo_refuses_an_unknown_method_before_any_work(cli, tmp_path):
    status, _, error = cli("bench", "training-stages", "--methods", "kl", "--output", tmp_path / "stages.json")
    assert status == 2 and "Choose from grpo, protect_files" in error
    assert not list(tmp_path.iterdir())


def test_the_tables_count_losses_and_read_curves_at_equal_cost():
    def record(method, first, second, seconds):
        curve = [
            {"rollouts": 0, "cpu_seconds": 0, "second": 0.2},
            {"rollouts": 64, "cpu_seconds": seconds, "second": second},
        ]
        rates = {"first": first, "second": [second], "first_held_out": [0.5], "second_held_out": [0.5]}
        return {"pair": "p", "seed": 0, "method": method, "settings": {}, "curve": curve, "pass_rates": rates}

    results = {
        "first_stages": [record("grpo", [0.9, 1.0, 0.89, 0.95], 0.2, 10)],
        "runs": [record("grpo", [0.5, 0.51, 0.0, 0.1], 0.7, 10), record("anchors", [0.9, 1.0, 0.89, 0.91], 0.8, 20)],
    }
    _, grpo, anchors = summary.outcome_table(results, "p").rows
    assert grpo[5] == "2 of 3"
    assert anchors[:8] == ["anchors", "92.5", "-1.0", "50.0", "+0.0", "0 of 3", "80.0", "+10.0"]
    by_label = arms(results, "p")
    assert by_label["anchors"].second_at_the_cost_of(by_label["grpo"], "cpu_seconds") == pytest.approx([0.5])


def test_a_file_of_version_1_opens():
    """Never regenerate the sample."""
    by_label = arms(read_results(SAMPLE), "products_sums")
    assert [(label, arm.lost(), arm.mastered()) for label, arm in by_label.items()] == [
        ("grpo", 2, 70),
        ("anchors", 0, 70),
    ]
    assert by_label["anchors"].cost("replayed_tokens").tolist() == [3603]


def test_a_file_of_version_1_through_main_ppo_opens():
    by_label = arms(json.loads(SAMPLE.with_name("training_stages_v1.json").read_text()), "products_sums")
    assert {label: arm.lost() for label, arm in by_label.items()} == {"grpo": 5, "protect_files": 0}


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "newer.json").write_text(json.dumps({"format": "retain-grpo-stages", "version": 99}))
    with pytest.raises(RetainError, match="version 99"):
        read_results(tmp_path / "newer.json")


def test_the_picture_joins_stage_2_to_stage_1_on_both_tasks():
    results = read_results(SAMPLE)
    for axes, task in zip(publish_stages.picture(results).axes, ("first", "second"), strict=True):
        stage_1, _, anchors = axes.get_lines()[:3]
        assert stage_1.get_xydata()[-1].tolist() == anchors.get_xydata()[0].tolist()
        assert anchors.get_xydata()[-1] == pytest.approx([48, 100 * results["runs"][1]["curve"][-1][task]])


def test_the_page_shows_the_committed_results():
    page = (ROOT / publish_stages.PAGE).read_text(encoding="utf-8")
    for table in publish_stages.tables(ROOT).values():
        assert table.as_markdown() in page, "run `make tables`"


def test_the_committed_results_have_the_default_settings():
    results = read_results(ROOT / publish_stages.RESULTS)
    assert results["recipe"] == asdict(Recipe())
    assert all(run["settings"] == DEFAULT_SETTINGS[run["method"]] for run in results["runs"]), "measure them again"
