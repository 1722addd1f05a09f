"""Rewrite the tables and the charts in docs/ from the committed results. Needs no GPU.

`python -m bench.report FILE...` first publishes the sections in those files, in place of the committed ones.
"""

import json
import math
import re
import sys
from pathlib import Path
from typing import Any

from . import weak_spots
from .harness.race import OURS, STREAM
from .harness.section import as_markdown
from .harness.variants import BOTH, COMPILED, FUSED, LIGER, STOCK
from .sections import decoding
from .sections.every import SECTIONS
from .sections.idioms import CONVNEXT
from .weak_spots import environment_of

RESULTS = Path(__file__).with_name("results.json")
DOCS = Path(__file__).parent.parent / "docs"
_MARKED = re.compile(r"(?s)(<!-- bench: (\w+) -->\n).*?(<!-- end -->)")
_LINES = {OURS: "#d1495b", "cuDNN": "#00798c", "QuACK": "#edae49", "Inductor": "#66a182", "Liger": "#8d6a9f"}
_LINES |= {"F.rms_norm": "#8d96a3"}
_BLOCK_BARS = {STOCK: "#8d96a3", LIGER: "#8d6a9f", FUSED: "#d1495b", COMPILED: "#66a182", BOTH: "#8c2231"}


def with_tables(page: str) -> str:
    """The page, with each marked stretch replaced by its section's table."""
    results = json.loads(RESULTS.read_text("utf-8"))

    def text(name: str) -> str:
        if name == "weak_spots":
            bars = weak_spots.bars_of(results)
            count = f"{sum(not bar.is_met for bar in bars)} of the {len(bars)} bars are missed."
            return f"{count}\n\n{as_markdown(weak_spots.table(results))}"
        if name == "environment":
            return f"{_described(results['environment'], besides={})}."
        table, usual = SECTIONS[name].markdown(results["sections"][name]), results["environment"]
        setting = _described(environment_of(results, name), besides=usual["versions"])
        if setting == usual["gpu"]:  # the same GPU as at the top of the page, and no other version
            return table
        return f"{table}\n\nMeasured on an {setting}."

    return _MARKED.sub(lambda match: f"{match[1]}{text(match[2])}\n{match[3]}", page)


def _described(setting: dict[str, Any], besides: dict[str, str]) -> str:
    """The GPU, and each version that is not among `besides`. Our own is left out: the results lie beside its code."""
    others = {name: version for name, version in setting["versions"].items() if besides.get(name) != version}
    versions = ", ".join(f"{name} {version}" for name, version in others.items() if name != "cupy_rmsnorm")
    return f"{setting['gpu']}, with {versions}" if versions else str(setting["gpu"])


def with_sections_of(results: dict[str, Any], run: dict[str, Any]) -> dict[str, Any]:
    """The results, with each section of a later run in place of their own."""
    for name, rows in run["sections"].items():
        if [row["name"] for row in rows] != list(SECTIONS[name].jobs):
            raise ValueError(f"the run lacks some rows of the section {name}, so it cannot be published")
    sections = results["sections"] | run["sections"]
    environments = results.get("environments", {}) | dict.fromkeys(run["sections"], run["environment"])
    in_order = {name: sections[name] for name in SECTIONS if name in sections}
    return {"environment": results["environment"], "environments": environments, "sections": in_order}


def draw_chart(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    rows = [row for row in results["sections"]["standard"] if math.prod(row["shape"]) >= 32 << 20]
    rows = sorted((row for row in rows if "float32" not in row["name"]), key=lambda row: row["shape"][1])
    figure = Figure(figsize=(11, 3.9), layout="constrained")
    figure.suptitle(f"bfloat16 tensors of 64 to 128 MiB on an {environment_of(results, 'standard')['gpu']}")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, direction in zip(panels, ("forward", "backward"), strict=True):
        for name, colour in {**dict(reversed(_LINES.items())), STREAM: "black"}.items():
            rates = [row["bytes"][direction] / row[direction].get(name, math.nan) / 1000 for row in rows]
            label = {OURS: "cupy_rmsnorm", STREAM: "streaming ceiling"}.get(name, name)
            style = "--" if name == STREAM else "o-"
            axes.plot(rates, style, color=colour, label=label, markersize=4, linewidth=2.4 if name == OURS else 1.1)
        axes.set_xticks(range(len(rows)), [str(row["shape"][1]) for row in rows], rotation=45)
        axes.set(title=direction, xlabel="width")
        axes.grid(alpha=0.25)
    panels[0].set(ylabel="GB/s", ylim=(0, None))  # after both are drawn, since this fixes the top too
    handles, labels = panels[1].get_legend_handles_labels()
    figure.legend(handles[::-1], labels[::-1], loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)


def draw_blocks(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    rows = {row["name"]: row["training"] for row in results["sections"]["blocks"]}
    rows["ConvNeXt V2, 8 blocks"] = next(row["µs"] for row in results["sections"]["idioms"] if row["name"] == CONVNEXT)
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    axes, width = figure.subplots(), 0.85 / len(_BLOCK_BARS)
    for number, (name, colour) in enumerate(_BLOCK_BARS.items()):
        times = [(row[STOCK], row.get(name)) for row in rows.values()]
        speeds = [stock["all"] / own["all"] if own else math.nan for stock, own in times]
        places = [at + width * (number - (len(_BLOCK_BARS) - 1) / 2) for at in range(len(rows))]
        axes.bar_label(axes.bar(places, speeds, width, color=colour, label=name), fmt="%.2f", fontsize=7)
    axes.set_xticks(range(len(rows)), list(rows))
    axes.set(
        title=f"One block, forward plus backward, on an {environment_of(results, 'blocks')['gpu']}",
        ylabel="speed over stock",
    )
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)


def draw_decoding(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    rows = {row["name"]: row["ms"] for row in results["sections"]["decoding"] if row["name"] != decoding.STATIC}
    colours = {decoding.STOCKS_BEST: "#8d96a3", decoding.REPLAYED: "#d1495b", decoding.WEIGHTS: "black"}
    figure = Figure(figsize=(11, 4.6), layout="constrained")
    axes, height = figure.subplots(), 0.85 / len(colours)
    for number, (name, colour) in enumerate(colours.items()):
        places = [at + height * (number - 1) for at in range(len(rows))]
        bars = axes.barh(places, [row[name] for row in rows.values()], height, color=colour, label=name)
        axes.bar_label(bars, fmt="%.1f", fontsize=8, padding=2)
    axes.set_yticks(range(len(rows)), list(rows))
    axes.invert_yaxis()
    axes.margins(x=0.08)
    axes.set(title=f"generate on an {environment_of(results, 'decoding')['gpu']}", xlabel="milliseconds a token")
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    results = json.loads(RESULTS.read_text("utf-8"))
    for path in sys.argv[1:]:
        results = with_sections_of(results, json.loads(Path(path).read_text("utf-8")))
    RESULTS.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n", "utf-8")
    for page in DOCS.glob("*.md"):
        page.write_text(with_tables(page.read_text("utf-8")), "utf-8")
    draw_chart(results, DOCS / "bandwidth.png")
    draw_blocks(results, DOCS / "blocks.png")
    draw_decoding(results, DOCS / "decoding.png")


if __name__ == "__main__":
    main()
