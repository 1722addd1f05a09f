"""The missed bars that the project has accepted, and the limit that holds each one, so that a regression still fails.

A limit is a little worse than the figure that was accepted or, for host time, than the range then seen across hosts.
docs/benchmark.md gives the reasons. Publishing a miss does not accept it: one that is not here fails the check.
"""

from collections.abc import Mapping
from typing import Any

from .harness.section import Bar
from .sections.every import SECTIONS

_ON_EVERY_GPU = {
    "host time, forward plus backward, each of a chain of 20, over F.rms_norm": 1.35,
    "host time, forward plus backward, a new row count on every call, over F.rms_norm": 1.65,
    "decoding, time over F.rms_norm's": 1.04,
    "Qwen3-0.6B, compiled, decoding over stock's": 1.03,
    "JAX, 16384 × 4096, forward plus backward, speed over XLA's": 1.16,
    "JAX, 65536 × 1024, forward plus backward, speed over XLA's": 1.16,
    "JAX, 524288 × 128, forward plus backward, speed over XLA's": 1.19,
    "JAX, 8192 × 7168, forward plus backward, speed over XLA's": 1.16,
}
_ON_ONE_GPU = {
    "H100": {
        "x transposed, 2 × 16777216 backward, over streaming": 4.4,
        "448 × 1024 forward between GEMMs, over the best peer": 1.07,
    },
    "H200": {
        "1024 × 65536 backward, over streaming": 1.15,
        "8192 × 4099 backward, over streaming": 1.34,
        "8187 × 4099 backward, over streaming": 1.34,
        "32737 × 1025 backward, over streaming": 1.34,
        "4097 × 8191 backward, over streaming": 1.37,
        "2048 × 16385 backward, over streaming": 1.73,
        "channels first, 21 × 1536 × 32 × 32 forward, over streaming": 1.72,
        "channels first, 21 × 1536 × 32 × 32 backward, over streaming": 2.21,
        "channels first, 16 × 2048 × 32 × 32 forward, over streaming": 1.70,
        "channels first, 16 × 2048 × 32 × 32 backward, over streaming": 2.17,
        "x transposed, 2 × 16777216 forward, over streaming": 4.37,
        "x transposed, 2 × 16777216 backward, over streaming": 4.82,
        "x transposed, 8 × 4194304 forward, over streaming": 4.17,
        "x transposed, 8 × 4194304 backward, over streaming": 4.52,
        "modulated, 128 × 256 × 1152, ours, forward, over stream": 1.19,
        "modulated, 128 × 256 × 1152, ours, stepwise, forward, over stream": 1.19,
        "modulated, 128 × 256 × 1152, ours, stepwise, forward plus backward, over stream": 1.34,
    },
}


def environment_of(results: Mapping[str, Any], section: str) -> dict[str, Any]:
    """The GPU and the versions. A section that was published from another run has its own."""
    return results.get("environments", {}).get(section, results["environment"])  # type: ignore[no-any-return]


def bars_of(results: Mapping[str, Any]) -> list[Bar]:
    """Those of every section in these results, each weak spot with its limit."""
    bars = []
    for name, rows in results["sections"].items():
        limits = dict(_ON_EVERY_GPU)
        for model, own in _ON_ONE_GPU.items():
            if model in environment_of(results, name)["gpu"]:
                limits |= own
        bars += [bar._replace(accepted=limits.get(bar.what)) for bar in SECTIONS[name].bars(rows)]
    return bars
