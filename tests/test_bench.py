"""The benchmark's own checks, and how it runs its rows. Nothing here is timed."""

import contextlib
import copy
import json

import pytest
import torch

from bench import __main__, jobs, model, report, side_by_side
from bench.section import Section

from .logged_jobs import failing_job, job_that_times_nothing, logged_job
from .torch.models import small_model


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
def test_the_published_kernels_pass_the_check_and_a_weak_spot_cannot_get_worse(tmp_path, slower, status):
    results = json.loads(report.SECOND.read_text("utf-8"))
    (row,) = [row for rows in results["sections"].values() for row in rows if row["name"] == "2048 × 16385"]
    row["backward"]["ours"] *= slower
    (path := tmp_path / "results.json").write_text(json.dumps(results))
    with_unaccepted_misses = {"group_norm", "mxfp8", "calls", "decoding", "census"}
    others = results["sections"].keys() - with_unaccepted_misses
    assert __main__.main([*others, "--check", "--load", str(path)]) == status


def test_the_benchmarks_model_check_sees_a_missing_norm():
    stock, tokens = model.with_uneven_norms(small_model("Qwen3")).bfloat16(), torch.randint(96, (2, 12))
    model.check_against(stock, {"copy": copy.deepcopy(stock)}, tokens)
    broken = copy.deepcopy(stock)
    for layer in broken.model.layers:
        layer.self_attn.q_norm.forward = layer.self_attn.k_norm.forward = lambda x: x
    with pytest.raises(AssertionError, match="broken computes other"):
        model.check_against(stock, {"broken": broken}, tokens)


def test_a_published_miss_that_was_not_accepted_fails_the_check(capsys):
    assert __main__.main(["group_norm", "--check", "--load", str(report.SECOND)]) == 1
    assert "MISSED GroupNorm" in capsys.readouterr().out


def test_rows_side_by_side_are_timed_alone_and_a_failure_loses_one_row(tmp_path):
    log = tmp_path / "log"
    work = [
        logged_job(log, "quick", building=0),
        failing_job(is_built=False),
        logged_job(log, "slow", building=0.5),
        failing_job(is_built=True),
        job_that_times_nothing,
    ]
    assert list(side_by_side.results_of(work)) == ["quick", None, "slow", None, "nothing"]
    lines = log.read_text().splitlines()
    assert sorted(lines[:2]) == ["quick is built", "slow is built"]
    assert lines[2:] == ["quick starts", "quick ends", "slow starts", "slow ends"]


def test_the_rows_of_a_run_keep_their_order_and_a_failed_one_fails_it(tmp_path, monkeypatch, capsys):
    batches = []

    def results_of(work):
        batches.append([each.__self__.name for each in work])
        return [None if each.__self__.name == "d" else each() for each in work]

    for name, rows in {"host": "ab", "standard": "cde"}.items():
        section = Section(dict.fromkeys(rows, dict), lambda rows: iter([[row["name"] for row in rows]]))
        monkeypatch.setitem(jobs.SECTIONS, name, section)
    monkeypatch.setattr(side_by_side, "results_of", results_of)
    monkeypatch.setattr(__main__, "environment", lambda: {"gpu": "imaginary GPU"})
    monkeypatch.setattr(jobs, "_stream", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "stream", lambda stream: stream)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "manual_seed", lambda seed: None)

    path = tmp_path / "results.json"
    assert __main__.main(["host", "standard", "--at-once", "2", "--out", str(path)]) == 1
    assert batches == [["c", "d"], ["e"]] and "FAILED standard: d" in capsys.readouterr().out
    sections = json.loads(path.read_text("utf-8"))["sections"]
    assert sections == {"host": [{"name": "a"}, {"name": "b"}], "standard": [{"name": "c"}, {"name": "e"}]}
