"""The two kernels that keep FP8's scales, against torch's operations."""

import copy

import pytest
import torch

from cupy_rmsnorm.torch import te
from cupy_rmsnorm.torch._mlp._delayed import SLOTS, Amaxes
from cupy_rmsnorm.torch._mlp._magnitudes import largest_of_parts


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_largest_magnitude_is_found_wherever_it_lies(kernel_device, dtype):
    assert largest_of_parts(torch.ones(0, 8, dtype=dtype, device=kernel_device)).tolist() == [0]
    for count in (3, 40_003):
        for place in (0, count // 2, count - 1):
            values = torch.rand(count).to(kernel_device, dtype)
            values[place] = -7
            assert largest_of_parts(values).amax() == 7
            values[place] = torch.nan
            assert largest_of_parts(values).amax().isnan()


@pytest.mark.parametrize(("length", "algorithm"), [(1, "max"), (3, "most_recent"), (3, "max"), (1100, "max")])
def test_a_step_by_the_kernel_is_a_step_by_torch(kernel_device, length, algorithm):
    recipe = te.DelayedScaling(margin=1, amax_history_len=length, amax_compute_algo=algorithm)
    by_kernel = Amaxes(length, torch.device(kernel_device))
    by_kernel.history[1:].uniform_(0, 2)
    by_torch = copy.deepcopy(by_kernel)
    for step in range(5):
        for number, slot in enumerate(SLOTS):
            for magnitudes in torch.rand(2 * ((step + number) % 3 > 0), 37).to(kernel_device) * 4.0 ** (2 - step):
                by_kernel.record(slot, magnitudes)
                by_torch.history[0, number].clamp_(min=magnitudes.max())
        found, wanted = by_kernel._advance_by_kernel(recipe), by_torch._advance_by_torch(recipe)
        assert torch.equal(found, wanted) and found.stride() == wanted.stride()
        assert torch.equal(by_kernel.history, by_torch.history) and torch.equal(by_kernel.factors, by_torch.factors)
