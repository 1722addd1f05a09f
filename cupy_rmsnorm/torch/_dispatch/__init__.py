"""From a torch call to the kernels: directly, through the operators, or by the formula. Importing it registers them."""

from . import autograd, scripting, sharding, vmap  # noqa: F401
