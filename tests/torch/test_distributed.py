"""DDP, FSDP2, DTensor and the MLP's tensor parallelism, on real processes. Each rank runs this file as a program."""

import copy
import functools
import itertools
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module
from torch.testing import assert_close as close

import cupy_rmsnorm.torch as ours

from ..backends import installed
from .common import WRITTEN_OUT, fused, inputs, results, rotated


def sharded_tensors(mesh):
    device, is_split = mesh.device_type, mesh.size() > 1
    for operation, (axis, parameter_axes) in itertools.product(
        sorted(WRITTEN_OUT.keys() - {"rotary"}), ((0, 1), (1, 2), (2, 1))
    ):
        tensors = inputs(device, (5, 4, 8), parameter_axes=parameter_axes)
        placements = [Shard(axis)] * 2 + [Shard(0) if parameter_axes == 2 else Replicate()] * 2
        spread = [
            distribute_tensor(t.detach(), mesh, [p]).requires_grad_() for t, p in zip(tensors, placements, strict=True)
        ]
        y, wanted = fused(operation)(*spread), results(WRITTEN_OUT[operation], tensors)
        dy = torch.arange(160.0, dtype=y.dtype, device=device).cos().view(y.shape)
        dx, dweight = torch.autograd.grad(y, spread[::2], distribute_tensor(dy, mesh, y.placements))
        close([each.full_tensor() for each in (y, dx, dweight)], [wanted[0], wanted[1], wanted[3]])
        if axis < 2 and is_split:
            assert y.placements == dx.placements == (Shard(axis),)
            assert dweight.placements == (Shard(0) if axis else Partial(),)
    compiled = torch.compile(fused("plain"), fullgraph=True, backend="aot_eager")
    spread = [distribute_tensor(t.detach(), mesh, [Shard(0) if t.ndim > 1 else Replicate()]) for t in tensors]
    y = compiled(*[t.requires_grad_() for t in spread]).full_tensor()
    dx = torch.autograd.grad(y, spread[0], dy)[0].full_tensor()
    close((y, dx), results(WRITTEN_OUT["plain"], tensors)[:2])
    for axis in (0, 1):  # the tables follow the tokens, and every head shares them
        x, cos, sin = tensors[0], *torch.randn(2, 5, 1, 6, dtype=dy.dtype, device=device)
        spread = [distribute_tensor(t.detach(), mesh, [Shard(axis) if t is x else Replicate()]) for t in (x, cos, sin)]
        y = ours.rotary_rms_norm(spread[0].requires_grad_(), *spread[1:], 8, eps=1e-6)
        dx = torch.autograd.grad(y, spread[0], distribute_tensor(dy, mesh, y.placements))[0]
        wanted = results(lambda x, cos=cos, sin=sin: rotated(WRITTEN_OUT["plain"](x, None, 1, 0), cos, sin), [x])
        close((y.full_tensor(), dx.full_tensor()), wanted)
        assert y.placements == (Shard(axis),) or not is_split
    x = torch.randn(6, 128, device=device)
    for options in ({}, {"block_size": 64}):
        spread, whole = (ours.rms_norm_fp8(t, (128,), **options) for t in (distribute_tensor(x, mesh, [Shard(0)]), x))
        close(spread.scale.full_tensor(), whole.scale)
        close(spread.data.to_local().float(), whole.data.float().chunk(mesh.size())[mesh.get_local_rank()])


def _full(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def data_parallel(mesh):
    device = mesh.device_type
    has_fsdp = device == "cuda" or torch.__version__ >= "2.7"  # torch 2.6's cannot run on the CPU
    for wrap in (torch.nn.parallel.DistributedDataParallel, *[lambda model: fully_shard(model, mesh=mesh)] * has_fsdp):
        whole = torch.nn.Sequential(
            ours.RMSNorm(6), torch.nn.RMSNorm(6, 1e-6), ours.LayerNormMLP(6, 8, device="cpu")
        ).to(device)
        assert len(ours.patch(whole).patched) == 1
        model, x = copy.deepcopy(whole), torch.randn(mesh.size(), 4, 6, device=device)
        if wrap is not torch.nn.parallel.DistributedDataParallel:
            for layer in model:
                wrap(layer)
        wrapped = wrap(model)
        for _ in range(2):
            for module, batch in (whole, x), (wrapped, x[mesh.get_local_rank()]):
                module(batch).sin().mean().backward()
                torch.optim.SGD(module.parameters(), lr=1).step()
        close([_full(p) for p in model.parameters()], list(whole.parameters()))


class AcrossRanks(torch.nn.RMSNorm):
    def forward(self, x):
        variance = x.float().square().mean(-1, keepdim=True)
        dist.all_reduce(variance)
        return self.weight * x * torch.rsqrt(variance / dist.get_world_size())


def patching(mesh):
    device, rank = mesh.device_type, mesh.get_local_rank()
    module = AcrossRanks(8, device=device)
    assert "all_reduce" in ours.patch(module).left[0].note
    wanted = [0.447, 1.342][rank] if mesh.size() == 2 else 1
    assert module(torch.full((8,), 1.0 + 2 * rank, device=device)).tolist() == pytest.approx([wanted] * 8, abs=1e-3)

    # After sharding. FSDP1 needs a GPU, and torch 2.6's FSDP2 too.
    wrappers = [functools.partial(FullyShardedDataParallel, use_orig_params=each) for each in (False, True)]
    wrappers = wrappers * (device == "cuda") + [functools.partial(fully_shard, mesh=mesh)]
    for wrap in wrappers * (device == "cuda" or torch.__version__ >= "2.7"):
        whole = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.RMSNorm(8, 1e-6)).to(device)
        torch.nn.init.normal_(whole[1].weight)
        wrapped, x = wrap(copy.deepcopy(whole)), torch.randn(4, 8, device=device)
        assert "no weight" not in ours.patch(wrapped).patched[0].note
        for step in range(3):
            if step == 2:
                ours.unpatch(wrapped)
            close(wrapped(x), whole(x))
            for module in (whole, wrapped):
                module(x).sin().mean().backward()
                torch.optim.SGD(module.parameters(), lr=1).step()
                module.zero_grad()


def fusing(mesh):
    from .test_fuse import WHOLE, Model, fusions, run, whole

    def shard(model):
        for module in (*model.layers, model):
            fully_shard(module, mesh=mesh)
        return model

    for wrap in torch.nn.parallel.DistributedDataParallel, shard:
        stock = Model(whole).to(mesh.device_type)
        model = copy.deepcopy(stock)
        wrapped = wrap(model)
        report, wrapped.first = ours.patch(wrapped, fuse=True), model.first
        for module in 2 * (stock, wrapped):
            run(module).sin().mean().backward()
            torch.optim.SGD(module.parameters(), lr=1).step()
            module.zero_grad()
        close([_full(p) for p in model.parameters()], list(stock.parameters()), rtol=1e-4, atol=1e-4)
        assert fusions(report) == WHOLE and not report.unfused, report


def sequence_parallel(mesh):
    whole = ours.RMSNorm(8, device=mesh.device_type)
    module, x = (
        parallelize_module(copy.deepcopy(whole), mesh, SequenceParallel()),
        torch.randn(3, 4, 8, device=mesh.device_type),
    )
    y = module(x.chunk(mesh.size(), 1)[mesh.get_local_rank()].contiguous())
    assert y.placements == (Shard(1),) or mesh.size() == 1
    y.full_tensor().sin().sum().backward()
    whole(x).sin().sum().backward()
    close((y.full_tensor(), module.weight.grad.full_tensor()), (whole(x), whole.weight.grad))


def tensor_parallel(mesh):
    size, rank = mesh.size(), mesh.get_local_rank()

    def share(name, tensor):
        if name.startswith("fc1"):  # each rank has its own two halves
            return torch.cat([half.chunk(size)[rank] for half in tensor.chunk(2)])
        return tensor.chunk(size, 1)[rank] if name == "fc2_weight" else tensor

    for splits, gathered in (False, False), (True, False), (True, True):
        options = {"activation": "swiglu", "return_layernorm_output": True, "device": mesh.device_type}
        whole = ours.LayerNormMLP(8, 12, **options)
        for parameter in whole.parameters():
            torch.nn.init.normal_(parameter, std=0.3)
        options |= {"sequence_parallel": splits, "return_layernorm_output_gathered": gathered}
        part = ours.LayerNormMLP(8, 12, set_parallel_mode=True, tp_size=size, **options)
        part.set_tensor_parallel_group(mesh.get_group())
        part.load_state_dict({name: share(name, tensor) for name, tensor in whole.state_dict().items()})
        x = torch.randn(4, 3, 8, device=mesh.device_type, requires_grad=True)
        mine = slice(4 // size * rank, 4 // size * (rank + 1)) if splits else slice(None)
        local = x.detach()[mine].requires_grad_()
        wanted, found = whole(x), part(local)
        close(found, (wanted[0][mine], wanted[1] if gathered else wanted[1][mine]))
        (wanted[0].sin().sum() + wanted[1].cos().sum()).backward()
        (found[0].sin().sum() + found[1].cos().sum() / (size if gathered else 1)).backward()
        close(local.grad, x.grad[mine])
        for name, parameter in part.named_parameters():
            if getattr(parameter, "sequence_parallel", False):  # as Megatron does
                dist.all_reduce(parameter.grad)
            close(parameter.grad, share(name, getattr(whole, name).grad))


@pytest.mark.parametrize("place", ["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_ranks_match_one_process(place, tmp_path):
    size = 1 if place == "gpu" else 2
    commands = [
        [sys.executable, "-m", __name__, place, str(rank), str(size), str(tmp_path / "store")] for rank in range(size)
    ]
    processes = [
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) for command in commands
    ]
    try:
        for process in processes:
            output = process.communicate(timeout=240)[0]
            assert process.returncode == 0 and "all match" in output, output[-4000:]
    finally:
        for process in processes:
            process.kill()


def main(place, rank, size, store):
    dist.init_process_group(
        "nccl" if place == "gpu" else "gloo", f"file://{store}", rank=int(rank), world_size=int(size)
    )
    mesh = init_device_mesh("cuda" if place == "gpu" else "cpu", (int(size),))
    for each in ("gpu",) if place == "gpu" else ("formula", "emulator"):
        with installed(each):
            for check in (sharded_tensors, data_parallel, patching, sequence_parallel, tensor_parallel):
                torch.manual_seed(0)
                check(mesh)
            if each != "formula" and torch.__version__ >= "2.7":
                fusing(mesh)
    dist.barrier()  # no rank may leave while another still talks to it
    dist.destroy_process_group()
    print("all match")


if __name__ == "__main__":
    main(*sys.argv[1:])
