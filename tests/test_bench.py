"""The benchmark's own checks, and how it runs its rows. Nothing here is timed."""

import copy
import json
import multiprocessing
import os

import pytest
import torch

from bench import __main__, jobs, report, weak_spots
from bench.harness import side_by_side
from bench.harness.section import Section
from bench.models.qwen import with_uneven_norms
from bench.sections import model

from .support.logged_jobs import failing_job, job_that_times_nothing, logged_job
from .support.models import small_model


@pytest.mark.parametrize(("backward", "status"), [(101.0, 0), (103.0, 1), (float("nan"), 1)])
def test_the_benchmarks_check_on_made_up_results(tmp_path, capsys, backward, status):
    times = {"stream": 100.0, "F.layer_norm": 102.0}
    row = {"name": "8 × 8", "shape": [8, 8], "forward": times | {"ours": 99.0}, "backward": times | {"ours": backward}}
    (path := tmp_path / "results.json").write_text(
        json.dumps({"environment": {"gpu": "imaginary GPU"}, "sections": {"layer_norm": [row]}})
    )
    assert __main__.main(["--check", "--load", str(path)]) == status
    assert ("MISSED 8 × 8 backward, over F.layer_norm" in capsys.readouterr().out) == bool(status)


@pytest.mark.parametrize(("slower", "status"), [(1.0, 0), (1.05, 1)])
def test_a_published_weak_spot_passes_the_check_and_cannot_get_worse(tmp_path, capsys, slower, status):
    results = json.loads(report.RESULTS.read_text("utf-8"))
    (row,) = [row for row in results["sections"]["layouts"] if row["name"] == "channels first, 16 × 2048 × 32 × 32"]
    row["backward"]["ours"] *= slower
    (path := tmp_path / "results.json").write_text(json.dumps(results | {"sections": {"layouts": [row]}}))
    assert __main__.main(["--check", "--load", str(path)]) == status
    assert f"{'MISSED' if status else 'WEAK SPOT'} {row['name']} backward" in capsys.readouterr().out


def test_the_published_results_are_whole_and_pass_the_check():
    sections = json.loads(report.RESULTS.read_text("utf-8"))["sections"]
    assert {name: [row["name"] for row in rows] for name, rows in sections.items()} == {
        name: [*section.jobs] for name, section in jobs.SECTIONS.items()
    }
    assert __main__.main(["--check", "--load", str(report.RESULTS)]) == 0


def test_each_accepted_limit_loosens_one_bar_that_exists():
    bars = {bar.what: bar for bar in weak_spots.bars_of(json.loads(report.RESULTS.read_text("utf-8")))}
    limits = [entry for spot in weak_spots.WEAK_SPOTS for entry in spot.limits.items()]
    assert len(limits) == len(dict(limits))
    assert not [name for name, limit in limits if bars[name]._replace(value=limit).is_met]


def test_a_section_from_a_later_run_is_published_with_its_own_gpu():
    results = json.loads(report.RESULTS.read_text("utf-8"))
    rows = copy.deepcopy(results["sections"]["layouts"])
    rows[0]["forward"]["ours"] *= 2
    later = report.with_sections_of(results, {"environment": {"gpu": "imaginary GPU"}, "sections": {"layouts": rows}})
    assert later["sections"] == results["sections"] | {"layouts": rows} != results["sections"]
    assert report.environment_of(later, "layouts") == {"gpu": "imaginary GPU"}
    assert report.environment_of(later, "standard") == report.environment_of(results, "standard")
    with pytest.raises(ValueError, match="lacks some rows"):
        report.with_sections_of(results, {"environment": {}, "sections": {"layouts": rows[1:]}})


@pytest.mark.parametrize(
    ("gpu", "versions", "said"),
    [
        ("H200", {"torch": "1", "cupy_rmsnorm": "later"}, ""),
        ("H100", {"torch": "1"}, "Measured on an H100."),
        ("H200", {"torch": "2"}, "Measured on an H200, with torch 2."),
    ],
)
def test_a_table_names_its_setting_only_where_that_is_not_the_pages(tmp_path, monkeypatch, gpu, versions, said):
    rows = json.loads(report.RESULTS.read_text("utf-8"))["sections"]["scaling"]
    results = {
        "environment": {"gpu": "H200", "versions": {"torch": "1", "cupy_rmsnorm": "earlier"}},
        "environments": {"scaling": {"gpu": gpu, "versions": versions}},
        "sections": {"scaling": rows},
    }
    monkeypatch.setattr(report, "RESULTS", tmp_path / "results.json")
    report.RESULTS.write_text(json.dumps(results))
    page = report.with_tables("<!-- bench: scaling -->\n<!-- end -->")
    after_table = page.removesuffix("<!-- end -->").rpartition("|")[2]
    assert after_table.strip() == said


def test_the_benchmarks_model_check_sees_a_missing_norm():
    stock, tokens = with_uneven_norms(small_model("Qwen3")).bfloat16(), torch.randint(96, (2, 12))
    model.check_against(stock, {"copy": copy.deepcopy(stock)}, tokens)
    broken = copy.deepcopy(stock)
    for layer in broken.model.layers:
        layer.self_attn.q_norm.forward = layer.self_attn.k_norm.forward = lambda x: x
    with pytest.raises(AssertionError, match="broken computes other"):
        model.check_against(stock, {"broken": broken}, tokens)


def test_a_weak_spot_of_one_gpu_fails_the_check_on_another(tmp_path, capsys):
    layouts = json.loads(report.RESULTS.read_text("utf-8"))["sections"]["layouts"]
    (path := tmp_path / "results.json").write_text(
        json.dumps({"environment": {"gpu": "NVIDIA H100"}, "sections": {"layouts": layouts}})
    )
    assert __main__.main(["--check", "--load", str(path)]) == 1
    assert "MISSED channels first" in capsys.readouterr().out


def test_rows_side_by_side_are_timed_alone_and_a_failure_loses_one_row(tmp_path):
    log = tmp_path / "log"
    work = [
        logged_job(log, "quick", building=0),
        failing_job(is_built=False),
        logged_job(log, "slow", building=0.5),
        failing_job(is_built=True),
        job_that_times_nothing,
    ]
    assert list(side_by_side.results_of(work, at_once=5)) == ["quick", None, "slow", None, "nothing"]
    lines = log.read_text().splitlines()
    assert sorted(lines[:2]) == ["quick is built", "slow is built"]
    assert lines[2:] == ["quick starts", "quick ends", "slow starts", "slow ends"]


def test_a_row_that_hangs_while_it_is_built_fails_alone_and_says_where(tmp_path, monkeypatch, capfd):
    """The others are still waiting for their turns when their own limits pass, and must not end with it."""
    monkeypatch.setattr(side_by_side, "_MOST_SECONDS_TO_BUILD", 2)
    log = tmp_path / "log"
    work = [logged_job(log, "hung", building=60), *3 * [logged_job(log, "quick", building=0)]]
    assert list(side_by_side.results_of(work, at_once=4)) == [None, "quick", "quick", "quick"]
    assert "in _logged" in capfd.readouterr().err


def test_a_process_serves_the_next_batch_unless_it_has_failed(tmp_path):
    log = tmp_path / "log"
    work = [os.getpid, failing_job(is_built=True), os.getpid, os.getpid]
    work += [logged_job(log, "quick", building=0), logged_job(log, "slow", building=0.5)]
    first, failed, same, new, *_ = side_by_side.results_of(work, at_once=2)
    assert failed is None and first == same and new not in (None, first)
    assert log.read_text().splitlines()[2:] == ["quick starts", "quick ends", "slow starts", "slow ends"]
    assert not multiprocessing.active_children()


@pytest.fixture
def made_up_rows(monkeypatch):
    """Rows a and b run alone, and c, d and e side by side. This gives those that were measured, and those to fail."""
    measured, failing = [], set()

    def measure(job):
        measured.append(job.name)
        return None if job.name in failing else {"name": job.name}

    for name, rows in {"host": "ab", "standard": "cde"}.items():
        section = Section(dict.fromkeys(rows), lambda rows: iter([[row["name"] for row in rows]]))
        monkeypatch.setitem(jobs.SECTIONS, name, section)
    monkeypatch.setattr(jobs.Job, "measure", measure)
    monkeypatch.setattr(side_by_side, "results_of", lambda work, at_once: (each() for each in work))
    monkeypatch.setattr(__main__, "environment", lambda: {"gpu": "imaginary GPU"})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    return measured, failing


def rows_in(path):
    sections = json.loads(path.read_text("utf-8"))["sections"]
    return "".join(row["name"] for rows in sections.values() for row in rows)


def test_a_failed_row_fails_the_run_and_resuming_measures_only_that(tmp_path, made_up_rows, capsys):
    (measured, failing), path = made_up_rows, tmp_path / "results.json"
    command = ["host", "standard", "--at-once", "2", "--out", str(path)]
    failing.add("d")
    assert __main__.main(command) == 1
    assert measured == [*"cdeab"] and rows_in(path) == "abce" and "FAILED standard: d" in capsys.readouterr().out
    failing.clear()
    assert __main__.main([*command, "--resume"]) == 0
    assert measured[5:] == ["d"] and rows_in(path) == "abcde"


def test_a_run_is_not_resumed_on_another_gpu(tmp_path, made_up_rows, monkeypatch):
    path = tmp_path / "results.json"
    __main__.main(["host", "--out", str(path)])
    monkeypatch.setattr(__main__, "environment", lambda: {"gpu": "another GPU"})
    with pytest.raises(SystemExit, match="cannot be resumed"):
        __main__.main(["standard", "--out", str(path), "--resume"])
    assert rows_in(path) == "ab"
