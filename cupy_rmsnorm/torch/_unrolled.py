"""The Python that runs on every call, written out for its operands.

A loop over the operands costs little in a timing loop. Between a model's other operators, where the processor's caches
are cold, it costs about 2% of a decoded token.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

from .._plan import ALIGNMENT

# Operands by name, in the arrangement in which a call returns them.
Returned: TypeAlias = "str | tuple[Returned, ...] | None"

_TEMPLATE = """
def bind(call, empty, stream, check, {recipes}):
    def run({given}):
        {allocate}
        addresses = {addresses}, = {read_addresses},
        if {needs_check}:
            check(addresses, {given})
        (call.launch if ({address_bits}) % {alignment} else call.launch_aligned)(addresses, stream())
        return {returned}
    return run
"""


@functools.cache
def unrolled(
    given: tuple[str, ...], fresh: tuple[str, ...], writes_given: bool, returned: Returned
) -> Callable[..., Callable[..., Any]]:
    """The template's `bind`. A recipe is the arguments of `empty` for one fresh result."""
    operands = (*given, *fresh)
    source = _TEMPLATE.format(
        recipes=", ".join(f"{name}_recipe" for name in fresh),
        given=", ".join(given),
        allocate="; ".join(f"{name} = empty(*{name}_recipe)" for name in fresh),
        addresses=", ".join(f"{name}_at" for name in operands),
        read_addresses=", ".join(f"{name}.data_ptr()" for name in operands),
        needs_check=writes_given or " or ".join(f"not {name}_at" for name in given),
        address_bits=" | ".join(f"{name}_at" for name in operands),
        alignment=ALIGNMENT,
        returned=repr(returned).replace("'", ""),
    )
    namespace: dict[str, Callable[..., Callable[..., Any]]] = {}
    exec(compile(source, f"<{__name__}>", "exec"), namespace)
    return namespace["bind"]
