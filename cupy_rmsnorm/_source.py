"""A kernel variant's CUDA source."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ._operands import OPERANDS, SCRATCH

COMPILER_OPTIONS = ("--std=c++17", "--fmad=false")

_PACKAGE = Path(__file__).parent
# Inside the package once installed, and beside it in a checkout.
KERNELS = _PACKAGE / "kernels_cu" if (_PACKAGE / "kernels_cu").is_dir() else _PACKAGE.parent / "kernels_cu"


class Binding(NamedTuple):
    """How a kernel sees an operand."""

    name: str
    slot: int  # in the list of addresses
    dtype: str
    access: str


class Variant(NamedTuple):
    """All that is compiled in."""

    kernel: str
    macros: tuple[tuple[str, int], ...]
    bindings: tuple[Binding, ...]
    types: tuple[tuple[str, str], ...]
    constants: tuple[tuple[str, bool | int | float | str], ...]

    @property
    def entry(self) -> str:
        return f"rmsnorm_{self.kernel}"


def source(variant: Variant, replacements: Mapping[str, str] | None = None) -> str:
    """One string with every header in place, since CuPy's disk cache does not look into includes."""
    files = {"variant.cuh": _declarations(variant), **(replacements or {})}
    seen: set[str] = set()

    def expand(name: str) -> str:
        if name in seen:
            return ""
        seen.add(name)
        text = files[name] if name in files else _read(name)
        return re.sub(r'^#include "(.+)"$', lambda match: expand(match[1]), text, flags=re.MULTILINE)

    return "".join(f"#define {name} {value}\n" for name, value in variant.macros) + expand(f"{variant.kernel}.cu")


@functools.cache
def _read(name: str) -> str:
    return (KERNELS / name).read_text(encoding="utf-8")


def _declarations(variant: Variant) -> str:
    def literal(value: object) -> str:
        return (
            str(value).lower() if isinstance(value, bool) else f"{value}f" if isinstance(value, float) else str(value)
        )

    operands = dict.fromkeys((*OPERANDS, *SCRATCH) if variant.bindings else (), "Absent")
    for name, slot, dtype, access in variant.bindings:
        operands[name] = f"Operand<{slot}, {dtype}, Access::k{access.title()}>"
    types = [*((name.title().replace("_", ""), value) for name, value in operands.items()), *variant.types]
    lines = [f"using {name} = {value};" for name, value in types]
    return "\n".join(lines + [f"constexpr auto {name} = {literal(value)};" for name, value in variant.constants])
