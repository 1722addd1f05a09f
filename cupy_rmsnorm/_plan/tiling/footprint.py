"""How many registers a thread needs to hold its share of a call's operands."""

from collections.abc import Mapping

from ..._spec.dtypes import ITEMSIZE
from ..._spec.operands import OPERANDS, Role, is_column_sum
from ..._spec.problem import Problem
from ..layout import Layout
from ..rotation import RotaryLayout
from ..tile import Tile


class Footprint:
    """`streamed`, `tables` and `resident` are bytes of registers for each element that a thread holds."""

    def __init__(self, problem: Problem, layout: Layout, access: Mapping[str, str]) -> None:
        self.problem, self.layout, self.costs = problem, layout, problem.costs
        read = {name: ITEMSIZE[problem[name].dtype] for name in access if name not in problem.results}
        self._wide = ITEMSIZE[problem.accumulator]
        self.streamed = sum(size for name, size in read.items() if OPERANDS[name].role is Role.ELEMENTS)
        self._parameters = sum(size for name, size in read.items() if OPERANDS[name].role is Role.PARAMETER)
        self.tables = sum(read.values()) - self.streamed - self._parameters
        self.resident = self._parameters + self._wide * sum(map(is_column_sum, access))
        self.rotation = RotaryLayout.of(problem, layout)
        is_strided = any(how == "strided" and OPERANDS[name].role is not Role.TABLE for name, how in access.items())
        self._divides = is_strided and len(layout.col_shape) > 1  # to find each column
        self.shifted = "shifted" in access.values()

    def registers(self, tile: Tile, copies: int = 1) -> int:
        """An estimate. It sets the compiler's limit, and test_compilation.py checks that nothing then spills."""
        data = tile.held * (self.resident + self._for_a_step(tile) + copies * self.streamed) // 4
        if self.problem.backward:
            working = self._working_in_backward(tile, copies)
        else:
            working = 24 + max(self.costs.forward_registers, 8 if self.problem.options.centered else 0)
            data = max(data, tile.held * 5 // 4 if tile.held > 16 else 16)  # what unpacking and packing take
        return data + working * self._wide // 4 + self._for_addressing(tile)

    def _working_in_backward(self, tile: Tile, copies: int) -> int:
        working = 40 + self.costs.backward_registers
        if tile.held > 16:
            working += self.costs.wide_backward_registers
        if self.problem.from_output:
            working += 16
        if len(self.layout.row_shape) > 1:
            working += 8
        if copies > 1 and tile.vectors == 3:
            working += 8
        return working

    def _for_addressing(self, tile: Tile) -> int:
        is_short_and_plain = tile.lanes < 32 and tile.warps == 1 and self.streamed + self.resident <= 10
        realigns_much = self.shifted and (tile.held > 16 or (self.problem.backward and not is_short_and_plain))
        return (16 if realigns_much else 0) + (32 if self._divides else 0)

    def _for_a_step(self, tile: Tile) -> int:
        """Bytes for each element that a step after the norm takes: tables, partners, or the norm's gradient."""
        partner, backward = self.rotation.partner(tile), self.problem.backward
        size = self.tables // 2 if self.rotation.has_half_tables and partner == "in_vector" else self.tables
        if self.rotation.cols and self.problem.options.rotate_first and backward:
            # The rotated x is held in float32, and the tables are needed again for dx.
            return size + self._wide + (2 * size + self.streamed + self._parameters if partner == "in_memory" else 0)
        if partner == "in_memory":  # the partners' inputs are loaded too
            size += self.streamed // 2 if backward else self.streamed + self._parameters
        # Backward works out the norm's gradient first, and that takes the place of these and of dy.
        return max(size, self._wide) if backward and self.costs.holds_gradient else size
