"""Importing this refuses a JAX that is missing or too old."""

_NEEDED = "cupy_rmsnorm.jax needs JAX 0.10 or later, which needs Python 3.11 or later"

try:
    import jax
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{_NEEDED}; {error}", name=error.name) from error

if jax.__version_info__ < (0, 10):
    raise ImportError(f"{_NEEDED}; this is JAX {jax.__version__}")
