"""Building models of transformers in the same way, whichever kernel packages are installed."""

import contextlib
import sys
from collections.abc import Iterator

_PACKAGES = ("fla", "mamba_ssm", "causal_conv1d")


@contextlib.contextmanager
def without_optional_kernels() -> Iterator[None]:
    """Makes fla, mamba_ssm and causal_conv1d look absent, so that a model built in here uses transformers' own code.

    With those packages it would run their kernels, which take minutes to tune, and its steps would not be replayed.
    transformers chooses when it first imports a family of models, so a family that is imported already is not changed.
    """
    imported = {name: sys.modules[name] for name in _PACKAGES if name in sys.modules}
    sys.modules.update(dict.fromkeys(_PACKAGES))  # type: ignore[arg-type]  # None makes the import fail
    try:
        yield
    finally:
        for name in _PACKAGES:
            del sys.modules[name]
        sys.modules.update(imported)
