"""The list of addresses that every launch of a plan takes."""

from .._spec.problem import Problem
from .sizes import Integer, ceil_div


class Addresses:
    """Numbers the operands, and after them the scratch arrays, which it lays out in one workspace."""

    def __init__(self, problem: Problem) -> None:
        self.operands = {name: number for number, (name, _) in enumerate(problem.operands)}
        self.scratch_offsets: list[Integer] = []
        self.workspace_bytes: Integer = 0

    def __len__(self) -> int:
        return len(self.operands) + len(self.scratch_offsets)

    def add_scratch(self, size: Integer) -> int:
        self.scratch_offsets.append(self.workspace_bytes)
        self.workspace_bytes += ceil_div(size, 256) * 256
        return len(self) - 1
