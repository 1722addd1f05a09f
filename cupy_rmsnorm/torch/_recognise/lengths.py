"""Sizes that report comparisons, so that a probe sees a forward branch on how long its input is."""

from collections.abc import Callable

# Is told the axes of a size, or None if they are no longer known, and the size or number that it is compared with.
OnComparison = Callable[[frozenset[int] | None, object], None]


class Length(int):
    """A product of sizes of the probe along `axes`, or with None any other integer that was computed from them."""

    axes: frozenset[int] | None
    on_comparison: OnComparison

    @classmethod
    def of(cls, value: int, axes: frozenset[int] | None, on_comparison: OnComparison) -> "Length":
        length = cls(value)
        length.axes, length.on_comparison = axes, on_comparison
        return length

    def __bool__(self) -> bool:
        return self != 0

    def __hash__(self) -> int:
        self.on_comparison(None, None)  # as in `length in {1, 2}`
        return int(self)


def _comparison(name: str) -> Callable[[Length, object], object]:
    def compare(self: Length, other: object) -> object:
        # Comparing x's shape with the gate's says nothing of either.
        if not (isinstance(other, Length) and self.axes and self.axes == other.axes):
            self.on_comparison(self.axes, other)
        return getattr(int, name)(self, other)

    return compare


def _arithmetic(name: str) -> Callable[[Length, object], object]:
    def compute(self: Length, other: object) -> object:
        if not isinstance(value := getattr(int, name)(self, other), int):
            return value
        theirs = other.axes if isinstance(other, Length) else None
        axes = self.axes | theirs if "mul" in name and self.axes and theirs else None
        return Length.of(value, axes, self.on_comparison)

    return compute


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Length, f"__{_name}__", _comparison(f"__{_name}__"))
for _name in ("add", "sub", "mul", "floordiv", "mod", "and", "rshift", "lshift"):
    for _dunder in (f"__{_name}__", f"__r{_name}__"):
        setattr(Length, _dunder, _arithmetic(_dunder))
