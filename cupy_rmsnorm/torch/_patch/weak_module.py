"""What a block's own methods are bound to, so that a model which is dropped is freed at once."""

import copy
import operator
import weakref
from collections.abc import Sequence

from torch.nn import Module


class WeakModule:
    """Stands for `self` in a method that the module holds as an attribute. The module itself would make a cycle.

    Such a method must still work for whoever has kept it, as in `return model.forward`. So this holds the module's
    attributes. When the module dies, those that lead back here are dropped, and the rest live as long as the method.
    """

    def __init__(self, module: Module, own_attributes: Sequence[str]) -> None:
        attributes = vars(module)

        def drop_own_attributes(_: object) -> None:
            for name in own_attributes:
                attributes.pop(name, None)

        self.reference = weakref.ref(module, drop_own_attributes)
        self._class, self._attributes = type(module), attributes

    def revived(self) -> Module:
        module = object.__new__(self._class)
        module.__dict__ = self._attributes
        return module

    def __deepcopy__(self, memo: dict[int, object]) -> Module:
        """A wrapper that has kept the method gets one that is bound to the module's copy."""
        return copy.deepcopy(module_of(self), memo)

    def __reduce__(self) -> tuple[object, ...]:
        return operator.getitem, ([module_of(self)], 0)


def module_of(owner: object) -> Module:
    """A library may have bound the method's function to the module itself."""
    if not isinstance(owner, WeakModule):
        return owner  # type: ignore[return-value]
    module = owner.reference()
    return owner.revived() if module is None else module
