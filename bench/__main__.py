"""Time cupy_rmsnorm beside the streaming ceiling and whichever peers are installed."""

import argparse
import contextlib
import importlib
import json
import platform
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from cupy_rmsnorm._runtime import driver

from .harness.race import Row
from .jobs import Job, rows_of
from .sections.every import SECTIONS
from .weak_spots import bars_of, environment_of


def environment() -> dict[str, Any]:
    versions = {"python": platform.python_version(), "CUDA driver": f"{driver.version() / 1000:.1f}"}
    for name in (
        "cupy_rmsnorm",
        "torch",
        "cupy",
        "triton",
        "transformers",
        "diffusers",
        "bitsandbytes",
        "fla",
        "flash_attn",
        "mamba_ssm",
        "jax",
        "cudnn",
        "quack",
        "flashinfer",
    ):
        with contextlib.suppress(ImportError):
            versions[name] = importlib.import_module(name).__version__
    with contextlib.suppress(ImportError):
        versions["liger"] = importlib.import_module("importlib.metadata").version("liger_kernel")
    with contextlib.suppress(ImportError):
        versions["cuDNN library"] = importlib.import_module("cudnn").backend_version_string()
    return {"gpu": torch.cuda.get_device_name(), "versions": versions}


def measure(names: list[str], pattern: str, path: Path, at_once: int, resumes: bool) -> dict[str, Any]:
    """The file is written again after each row, so an interrupted run keeps those that it has."""
    jobs = [Job(section, name) for section in names for name in SECTIONS[section].jobs if re.search(pattern, name)]
    if not jobs:
        sys.exit(f"--rows {pattern!r} matches no row of {', '.join(names)}")
    setting = environment()
    rows = _rows_in(path, setting) if resumes else {}
    jobs = [job for job in jobs if rows.get(job) is None]
    path.parent.mkdir(parents=True, exist_ok=True)
    with tqdm(rows_of(jobs, at_once), total=len(jobs), unit="row") as progress:
        for job, row in progress:
            progress.set_description(f"after {job}")
            rows[job] = row
            path.write_text(json.dumps(_results(setting, rows), indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
    return _results(setting, rows)


def _rows_in(path: Path, setting: dict[str, Any]) -> dict[Job, Row | None]:
    earlier = json.loads(path.read_text("utf-8"))
    if earlier["environment"] != setting:
        sys.exit(f"{path} cannot be resumed: it was measured with {earlier['environment']}, and this is {setting}")
    return {Job(section, row["name"]): row for section, rows in earlier["sections"].items() for row in rows}


def _results(setting: dict[str, Any], rows: Mapping[Job, Row | None]) -> dict[str, Any]:
    """The rows stand in the sections' own order, whichever was measured first."""
    results: dict[str, Any] = {"environment": setting, "sections": {}}
    every_job = (Job(name, row_name) for name, section in SECTIONS.items() for row_name in section.jobs)
    for job in every_job:
        if job not in rows:
            continue
        if rows[job] is None:
            results.setdefault("failed", []).append(str(job))
        else:
            results["sections"].setdefault(job.section, []).append(rows[job])
    return results


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)} (default: all)")
    parser.add_argument("--check", action="store_true", help="exit with 1 if a bar or a weak spot's limit is missed")
    # It is not called --only, since Inductor pastes the value of an option of that name into the code that it writes.
    parser.add_argument("--rows", default="", metavar="REGEX", help="measure only the rows whose names match")
    parser.add_argument("--out", type=Path, default=Path("build/bench.json"), help="where the results go (%(default)s)")
    parser.add_argument(
        "--at-once",
        type=int,
        default=1,
        metavar="N",
        help="build N rows side by side, then time them one by one. All N must fit in the GPU's memory together",
    )
    parser.add_argument("--resume", action="store_true", help="keep the rows that --out has, and measure the rest")
    parser.add_argument("--load", type=Path, metavar="JSON", help="show and check earlier results; needs no GPU")
    options = parser.parse_args(arguments)
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"no section is named {', '.join(sorted(unknown))}; there are {', '.join(SECTIONS)}")
    if options.at_once < 1:
        parser.error(f"--at-once is {options.at_once}; it must be at least 1")
    if options.resume and not options.out.exists():
        parser.error(f"--resume needs the results of an earlier run, and {options.out} does not exist")
    if not options.load and not torch.cuda.is_available():
        parser.error("measuring needs a CUDA GPU, and torch finds none")
    names = options.sections or list(SECTIONS)
    if options.load:
        results = json.loads(options.load.read_text("utf-8"))
    else:
        results = measure(names, options.rows, options.out, options.at_once, options.resume)

    shown = {name: rows for name, rows in results["sections"].items() if name in names}
    for name, rows in shown.items():
        print(f"\n{name}, on an {environment_of(results, name)['gpu']}\n\n{SECTIONS[name].markdown(rows)}")
    bars = bars_of(results | {"sections": shown})
    missed = [bar for bar in bars if not bar.is_met]
    print(f"\n{len(bars) - len(missed)} of {len(bars)} bars are met.")
    for bar in missed:
        print("WEAK SPOT" if bar.passes else "MISSED", bar)
    for job in results.get("failed", ()):
        print("FAILED", job)
    return int("failed" in results or (options.check and not all(bar.passes for bar in missed)))


if __name__ == "__main__":
    sys.exit(main())
