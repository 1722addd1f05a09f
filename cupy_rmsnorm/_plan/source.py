"""A kernel variant's CUDA source."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from .._spec.operands import OPERANDS, SCRATCH, Role

COMPILER_OPTIONS = ("--std=c++17", "--fmad=false")
_VARIANT = "// The variant's declarations."

_PACKAGE = Path(__file__).parent.parent
# Inside the package once installed, and beside it in a checkout.
KERNELS = _PACKAGE / "kernels_cu" if (_PACKAGE / "kernels_cu").is_dir() else _PACKAGE.parent / "kernels_cu"


Constant = bool | int | float | str


class Binding(NamedTuple):
    """How a kernel sees an operand."""

    name: str
    slot: int  # in the list of addresses
    dtype: str
    access: str
    is_grouped: bool = False


class Variant(NamedTuple):
    """All that is compiled in."""

    kernel: str
    threads: int
    macros: tuple[tuple[str, int], ...]
    bindings: tuple[Binding, ...]
    types: tuple[tuple[str, str], ...]
    constants: tuple[tuple[str, Constant], ...]

    @property
    def entry(self) -> str:
        return f"rmsnorm_{self.kernel}"

    def __str__(self) -> str:
        formats = [f"{name} {dtype}" for name, _, dtype, *_ in self.bindings]
        return f"{self.kernel} ({', '.join(formats + [value for name, value in self.types if 'Tile' in name])})"


def source(variant: Variant, replacements: Mapping[str, str] | None = None) -> str:
    """One string with every header in place, since CuPy's disk cache does not look into includes."""
    files = {"variant.cuh": _VARIANT, **(replacements or {})}
    seen: set[str] = set()

    def expand(name: str) -> str:
        if name in seen:
            return ""
        seen.add(name)
        text = files[name] if name in files else _read(name)
        return re.sub(r'^#include "(.+)"$', lambda match: expand(match[1]), text, flags=re.MULTILINE)

    (entry,) = KERNELS.glob(f"*/{variant.kernel}.cu")
    defines = "".join(f"#define {name} {value}\n" for name, value in variant.macros)
    text = expand(entry.relative_to(KERNELS).as_posix())
    # Without the names that this kernel never reads, calls with other options share its compilation.
    used = set(re.findall(r"\w+", re.sub(r"//.*", "", text)))
    declarations = [line for name, line in _declarations(variant) if name in used]
    return defines + text.replace(_VARIANT, "\n".join(declarations))


@functools.cache
def _read(name: str) -> str:
    return (KERNELS / name).read_text(encoding="utf-8")


def type_name(operand: str) -> str:
    """What the kernels call it."""
    return operand.title().replace("_", "")


def _declarations(variant: Variant) -> list[tuple[str, str]]:
    def literal(value: object) -> str:
        if isinstance(value, bool):
            return str(value).lower()
        return f"{value}f" if isinstance(value, float) else str(value)

    operands = dict.fromkeys((*OPERANDS, *SCRATCH) if variant.bindings else (), "Absent")
    for name, slot, dtype, access, is_grouped in variant.bindings:
        if variant.kernel == "projection":  # every block reads its x
            is_streamed = name == "matrix"
        else:
            is_streamed = name in OPERANDS and OPERANDS[name].role is Role.ELEMENTS
        flags = f"{literal(is_streamed)}, {literal(is_grouped)}"
        operands[name] = f"Operand<{slot}, {dtype}, Access::k{access.title()}, {flags}>"
    types = [*((type_name(name), value) for name, value in operands.items()), *variant.types]
    lines = [(name, f"using {name} = {value};") for name, value in types]
    return lines + [(name, f"constexpr auto {name} = {literal(value)};") for name, value in variant.constants]
