"""Building models of transformers in the same way, whichever kernel packages are installed."""

import contextlib
import sys
from collections.abc import Iterator

_PACKAGES = ("fla", "mamba_ssm", "causal_conv1d")


@contextlib.contextmanager
def without_optional_kernels() -> Iterator[None]:
    """A family that is first imported in here keeps transformers' own code for linear attention and Mamba's scan.

    With those packages it would run their kernels, which take minutes to tune, and its steps would not be replayed.
    """
    imported = {name: sys.modules[name] for name in _PACKAGES if name in sys.modules}
    sys.modules.update(dict.fromkeys(_PACKAGES))  # type: ignore[arg-type]  # None makes the import fail
    try:
        yield
    finally:
        for name in _PACKAGES:
            del sys.modules[name]
        sys.modules.update(imported)
