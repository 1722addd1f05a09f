"""How many registers a thread needs to hold its share of a call's operands."""

from collections.abc import Mapping

from .._spec.dtypes import ITEMSIZE
from .._spec.operands import OPERANDS, Role, is_column_sum
from .._spec.problem import Problem
from .layout import Layout
from .rotation import Rotation
from .tile import Tile


class Footprint:
    def __init__(self, problem: Problem, layout: Layout, access: Mapping[str, str]) -> None:
        self.problem, self.layout = problem, layout
        # Bytes of registers for each element that a thread holds.
        read = {name: ITEMSIZE[problem[name].dtype] for name in access if name not in problem.results}
        self._wide = ITEMSIZE[problem.accumulator]
        self.streamed = sum(size for name, size in read.items() if OPERANDS[name].role is Role.ELEMENTS)
        self._parameters = sum(size for name, size in read.items() if OPERANDS[name].role is Role.PARAMETER)
        self.tables = sum(read.values()) - self.streamed - self._parameters
        self.resident = self._parameters + self._wide * sum(map(is_column_sum, access))
        self.rotation = Rotation.of(problem, layout)
        self.activates = bool(problem.options.activation or problem.options.post_activation)
        is_strided = any(how == "strided" and OPERANDS[name].role is not Role.TABLE for name, how in access.items())
        self._divides = is_strided and len(layout.col_shape) > 1  # to find each column
        self.shifted = "shifted" in access.values()

    def registers(self, tile: Tile, copies: int = 1) -> int:
        """An estimate. It sets the compiler's limit, and tests/test_compilation.py checks that nothing then spills."""
        options, held = self.problem.options, tile.elements * tile.vectors
        data = held * (self.resident + self._neighbours(tile) + copies * self.streamed) // 4
        if self.problem.backward:
            working = 40 + 24 * self.activates + 16 * self.problem.from_output
            working += 16 * ("gain" in self.problem and held > 16)
            working += 8 * (len(self.layout.row_shape) > 1) + 8 * (copies > 1 and tile.vectors == 3)
        else:
            working = 24 + 8 * (self.activates or options.centered or self.tables > 0)
            data = max(data, held * 5 // 4 if held > 16 else 16)  # what unpacking and packing take
        is_short_and_plain = tile.lanes < 32 and tile.warps == 1 and self.streamed + self.resident <= 10
        return (
            data
            + working * self._wide // 4
            + self.shifted * (16 if held > 16 or (self.problem.backward and not is_short_and_plain) else 0)
            + 32 * self._divides
        )

    def _neighbours(self, tile: Tile) -> int:
        """Bytes of registers for each element that a rotation or an activation after the norm takes."""
        partner, backward = self.rotation.partner(tile), self.problem.backward
        tables = self.tables // (1 + (self.rotation.has_half_tables and partner == "in_vector"))
        reloaded = (self.streamed // 2 if backward else self.streamed + self._parameters) * (partner == "in_memory")
        # Backward works out the norm's gradient first, and that takes the place of these and of dy.
        holds_gradient = backward and (tables or self.problem.options.post_activation)
        return max(tables + reloaded, self._wide if holds_gradient else 0)
