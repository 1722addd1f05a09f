"""The benchmark: python -m bench --help."""

import os

# JAX would otherwise take most of the GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
