"""Second derivatives, forward mode and torch.func."""

import pytest
import torch
from torch import func
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close as close

from ...support.backends import installed
from ...support.oracle import OPERATIONS
from ...support.torch_operations import NEIGHBOURS, WRITTEN_OUT, fused, inputs

every_operation = pytest.mark.parametrize("operation", OPERATIONS)
ALL = (0, 1, 2, 3)


@pytest.mark.parametrize(
    ("operation", "options"),
    [
        *((name, {}) for name in WRITTEN_OUT),
        *((name, {"memory_efficient": True}) for name in ("plain", "add", "layer", "add_layer")),
    ],
    ids=str,
)
@pytest.mark.sampled(3)
def test_gradcheck_and_gradgradcheck(device, operation, options):
    function, tensors = fused(operation, **options), inputs(device)
    assert gradcheck(function, tensors, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert gradgradcheck(function, tensors, check_fwd_over_rev=True, check_batched_grad=True, fast_mode=True)


def test_gradcheck_with_per_head_weights(device):
    tensors = inputs(device, (2, 3, 8), parameter_axes=2)
    assert gradcheck(fused("plain"), tensors, fast_mode=True) and gradgradcheck(fused("plain"), tensors, fast_mode=True)


def loss(function):
    return lambda *tensors: function(*tensors).sin().sum()


def penalty(function, tensors):
    """An outer backward through torch.func.grad, as meta-learning has it."""
    total = sum(gradient.square().sum() for gradient in func.grad(loss(function), ALL)(*tensors))
    return torch.autograd.grad(total, tensors, allow_unused=True, materialize_grads=True)


FIRST_ORDER = {
    "grad": lambda f, t: func.grad(loss(f), ALL)(*t),
    "jvp": lambda f, t: func.jvp(f, tuple(t), tuple(each.cos() for each in t)),
    "vmap": lambda f, t: func.vmap(f, (1, 0, None, None))(t[0].t(), t[1], t[2], t[3]),
    "vmap over weights": lambda f, t: func.vmap(f, (None, None, 0, None))(t[0], t[1], t[1], t[3]),
    "per-sample gradients": lambda f, t: func.vmap(func.grad(loss(f), ALL), (0, 0, None, None))(*t),
    "grad of vmap": lambda f, t: func.grad(loss(func.vmap(f, (0, 0, None, None))), ALL)(*t),
    "jacrev": lambda f, t: func.jacrev(f, ALL)(*t),
    "jacfwd": lambda f, t: func.jacfwd(f, ALL)(*t),
}
HIGHER_ORDER = {
    "hessian": lambda f, t: func.hessian(loss(f), (0, 2))(*t),
    "forward over forward": lambda f, t: func.jacfwd(func.jacfwd(loss(f)))(*t),
    "backward through grad": penalty,
    "backward through jvp": lambda f, t: torch.autograd.grad(FIRST_ORDER["jvp"](f, t)[1].sum(), t[0]),
    "functionalize": lambda f, t: func.functionalize(f)(*t),
}


@pytest.mark.parametrize(
    ("operation", "options"),
    [*((n, {}) for n in (*OPERATIONS, *NEIGHBOURS[:3])), ("plain", {"memory_efficient": True})],
    ids=str,
)
@pytest.mark.sampled(2)
def test_transforms(device, operation, options):
    tensors = inputs(device)
    for name, transform in (FIRST_ORDER | HIGHER_ORDER).items():
        found, wanted = transform(fused(operation, **options), tensors), transform(WRITTEN_OUT[operation], tensors)
        close(found, wanted, msg=lambda text: f"{name}: {text}")  # noqa: B023


@pytest.mark.parametrize("name", FIRST_ORDER)
def test_the_first_order_stays_on_the_emulators_kernels(name):
    with installed("emulator") as emulator:
        FIRST_ORDER[name](fused("plain"), inputs("cpu"))
    assert "fused_forward" in emulator.launched
    assert name.startswith("vmap") or any("backward" in kernel for kernel in emulator.launched)
