"""DDP, FSDP2, DTensor and the MLP's tensor parallelism, on real processes. Each rank runs this file as a program."""

import contextlib
import copy
import functools
import importlib.util
import itertools
import subprocess
import sys
import tempfile
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module
from torch.testing import assert_close as close

import cupy_rmsnorm.torch as ours
from cupy_rmsnorm.torch import te
from cupy_rmsnorm.torch._mlp import _gemm, _parallel

from ..support.backends import installed
from ..support.torch_operations import WRITTEN_OUT, fused, inputs, results, rotated, scaled_mm


def sharded_tensors(mesh):
    device, is_split = mesh.device_type, mesh.size() > 1
    for operation, (axis, parameter_axes) in itertools.product(
        sorted(name for name in WRITTEN_OUT if "rota" not in name), ((0, 1), (1, 2), (2, 1))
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


def has_fsdp_on(device):
    """On the CPU torch 2.6's cannot run, and 2.7's and 2.8's give wrong gradients, with torch's own norms too."""
    return device == "cuda" or torch.__version__ >= "2.9"


def data_parallel(mesh):
    device = mesh.device_type
    has_fsdp = has_fsdp_on(device)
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


def sharded_fp8_weights(mesh):
    """The weight's rows do not divide among two ranks, and its halves need different scales."""
    device = mesh.device_type

    def built(on):
        with te.fp8_model_init():
            return te.LayerNormLinear(16, 15, params_dtype=torch.bfloat16, device=on)

    def shard_of(block):
        return block.weight.to_local().parts()[0]

    options = {"loaded first": {}, "loaded later": {}, "on the meta device": {}}
    options |= {"offloaded": {"offload_policy": CPUOffloadPolicy()}} if device == "cuda" else {}
    for way, more in options.items() if has_fsdp_on(device) else ():
        whole, x = built(device), torch.randn(4, 16, device=device, dtype=torch.bfloat16)
        whole.weight.data[8:] *= 4
        block, state = built("meta" if way == "on the meta device" else device), whole.state_dict()
        if way in ("loaded first", "offloaded"):
            block.load_state_dict(state)
        fully_shard(block, mesh=mesh, reshard_after_forward=True, **more)
        if way == "on the meta device":
            block.to_empty(device=device)
        if way in ("loaded later", "on the meta device"):
            block.load_state_dict({name: distribute_tensor(each, mesh, [Shard(0)]) for name, each in state.items()})
        del state
        for _ in range(2):
            close(block(x), whole(x), rtol=0.02, atol=0.02)
            for module in (whole, block):
                module(x).sin().sum().backward()
                # An offloaded step runs on the CPU, which would round any other rate to bfloat16.
                torch.optim.SGD(module.parameters(), lr=0.125).step()
                module.zero_grad()
            assert shard_of(block).element_size() == 1 and len(shard_of(block)) <= 16 // mesh.size()
        saved = block.state_dict()["weight"]
        assert type(saved.to_local()) is torch.Tensor
        close(saved.to(device).full_tensor(), whole.weight.dequantize(), rtol=0.13, atol=1e-3)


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
    for wrap in wrappers * has_fsdp_on(device):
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
    from ..support.fusing import WHOLE, Model, fusions, run, whole

    def shard(model):
        for module in (*model.layers, model):
            fully_shard(module, mesh=mesh)
        return model

    for wrap in torch.nn.parallel.DistributedDataParallel, *[shard] * has_fsdp_on(mesh.device_type):
        stock = Model(whole, 2).to(mesh.device_type)
        model = copy.deepcopy(stock)
        wrapped = wrap(model)
        report, wrapped.first = ours.patch(wrapped, fuse="always"), model.first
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


def column_parallel_and_overlaps(mesh):
    """Both blocks, split by sequence, against themselves in one process."""
    size, rank, device, group = mesh.size(), mesh.get_local_rank(), mesh.device_type, mesh.get_group()
    overlaps = dict.fromkeys(("ub_overlap_ag", "ub_overlap_rs", "ub_overlap_rs_dgrad", "ub_bulk_dgrad"), True)
    recipes = None, te.Float8CurrentScaling(), te.DelayedScaling(), te.Float8BlockScaling(), te.MXFP8BlockScaling()
    for kind, recipe, flags in itertools.product((te.LayerNormMLP, te.LayerNormLinear), recipes, ({}, overlaps)):
        options = {"params_dtype": torch.bfloat16, "device": device, "return_layernorm_output": True}
        whole = kind(128, 256, **options)
        options |= {"set_parallel_mode": True} if kind is te.LayerNormMLP else {"parallel_mode": "column"}
        part = kind(128, 256, tp_group=group, sequence_parallel=True, **options, **flags)

        def share(name, tensor):
            is_shared = name.startswith("layer_norm") or name == "fc2_bias"
            return tensor if is_shared else tensor.chunk(size, int(name == "fc2_weight"))[rank]

        part.load_state_dict({name: share(name, tensor) for name, tensor in whole.state_dict().items()})
        x = torch.randn(128, 128, device=device, dtype=torch.bfloat16) * torch.arange(1, 129, device=device)[:, None]
        x, dy, found = x.requires_grad_(), torch.randn(128, 128 if kind is te.LayerNormMLP else 256).to(x), []
        local, own_dy = (
            x.detach().chunk(size)[rank].requires_grad_(),
            dy.chunk(size, int(kind is te.LayerNormLinear))[rank],
        )
        if flags and isinstance(recipe, (te.Float8BlockScaling, te.MXFP8BlockScaling)) and size > 1:
            with te.autocast(recipe=recipe), pytest.raises(NotImplementedError, match="ub_overlap_ag"):
                part(local)
            continue
        for block, given, gradient in (whole, x, dy), (part, local, own_dy):
            for is_second in (False, True):  # delayed scaling's second step has a history
                if is_second and isinstance(recipe, te.DelayedScaling):
                    # A rank's first scales are its own. Only rank 0 gets the whole block's history, and must share it.
                    if block is whole:
                        history = whole._amaxes.history.clone()
                    else:
                        part._amaxes.history.copy_(history * (rank == 0))
                with te.autocast(recipe is not None, recipe=recipe):
                    y, normalised = block(given)
                leaves = [given, *(p for p in block.parameters() if p.ndim == 2)]
                gradients = torch.autograd.grad([y, normalised], leaves, [gradient, torch.ones_like(normalised)])
            found.append([y, *gradients])
        names = [name for name, parameter in whole.named_parameters() if parameter.ndim == 2]
        wanted = [found[0][0].chunk(size, int(kind is te.LayerNormLinear))[rank], found[0][1].chunk(size)[rank]]
        wanted += map(share, names, found[0][2:])
        # A rank's own scale rounds its part otherwise.
        most = 0.12 if isinstance(recipe, te.Float8CurrentScaling) else 0.03
        for a, b in zip(found[1], wanted, strict=True):
            assert (a.float() - b).norm() < most * b.float().norm(), (kind, recipe, flags)


def other_reductions(mesh):
    """fc2's, in MXFP8 and in symmetric memory, against the group's own."""
    options = {"params_dtype": torch.bfloat16, "device": mesh.device_type, "set_parallel_mode": True}
    torch.manual_seed(mesh.get_local_rank())
    x, is_split = torch.randn(32, 64).to(mesh.device_type, torch.bfloat16), mesh.size() > 1
    block = te.LayerNormMLP(64, 128, tp_group=mesh.get_group(), sequence_parallel=True, **options)
    with te.autocast(recipe=te.MXFP8BlockScaling()):
        found, wanted = block(x, fp8_output=True).float(), block(x).float()
    assert 0.01 < (found - wanted).norm() / wanted.norm() < 0.04 if is_split else found.equal(wanted)
    assert block(x, fp8_output=True).equal(block(x))
    block = te.LayerNormMLP(67, 128, tp_group=mesh.get_group(), **options)
    for kind, rows in itertools.product(("one_shot", "two_shot"), (5, 3, 200)):
        x = torch.randn(rows, 67).to(x)
        block.symmetric_ar_type = None
        wanted = results(lambda x, *_: block(x), [x.requires_grad_(), *block.parameters()])
        block.symmetric_ar_type = kind
        close(results(lambda x, *_: block(x), [x, *block.parameters()]), wanted)
    assert len(_parallel._symmetric_buffers.get(mesh.get_group(), ())) == 3 * is_split


def sharded_activations(mesh):
    whole = te.LayerNormMLP(8, 13, device=mesh.device_type)
    block, x, saved = copy.deepcopy(whole), torch.randn(5, 8, device=mesh.device_type, requires_grad=True), []
    block.fsdp_group = mesh.get_group()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        found = results(lambda x, *_: block(x), [x, *block.parameters()])
    close(found, results(lambda x, *_: whole(x), [x, *whole.parameters()]))
    if mesh.size() == 2:
        assert [t.untyped_storage().nbytes() // 4 for t in saved[:2]] == [20, 33]
    if mesh.size() == 2 and not x.is_cuda:  # on a GPU the failure ends the process
        with pytest.raises(RuntimeError, match="fsdp_group had different activations"):
            block(x + mesh.get_local_rank()).sum().backward()


class ApexNorm:
    def __new__(cls, config, hidden_size, eps):
        return getattr(ours.apex, f"Fused{config.normalization}")(hidden_size, eps)


def megatron(mesh):
    """A real layer with its own norm, with ours, and with our apex names. Without dropout it needs no generator."""
    from megatron.core import parallel_state
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig, TransformerLayer

    parallel_state.initialize_model_parallel()
    sizes = {"num_layers": 1, "hidden_size": 32, "num_attention_heads": 2, "hidden_dropout": 0, "attention_dropout": 0}
    x, mask = torch.randn(6, 2, 32, device=mesh.device_type), torch.ones(1, 1, 6, 6, device=mesh.device_type).triu(1)
    for normalization in ("RMSNorm", "LayerNorm"):
        layers = []
        for make in (None, ours.megatron.Norm, ApexNorm):
            norms = {"normalization": normalization, "qk_layernorm": True}
            spec = copy.deepcopy(get_gpt_layer_local_spec(**norms).submodules)
            attention = spec.self_attention.submodules
            if make:
                spec.input_layernorm = spec.pre_mlp_layernorm = attention.q_layernorm = attention.k_layernorm = make
            config = TransformerConfig(**sizes, **norms, use_cpu_initialization=True)
            layers.append(TransformerLayer(config, spec).to(x.device))
        for parameter in layers[0].parameters():
            torch.nn.init.normal_(parameter, std=0.3)
        found = []
        for layer in layers:
            layer.load_state_dict(layers[0].state_dict())
            with mock.patch("megatron.core.tensor_parallel.get_cuda_rng_tracker"):
                found.append(results(lambda *_, f=layer: f(x, mask.bool())[0], [*layer.parameters()]))
        assert isinstance(layers[1].self_attention.q_layernorm, getattr(te, normalization))
        close(found[1:], [found[0]] * 2, rtol=1e-3, atol=1e-4)
    parallel_state.destroy_model_parallel()


def megatrons_spec(is_ours, **norms):
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer.identity_op import IdentityOp

    spec = copy.deepcopy(get_gpt_layer_local_spec(**norms).submodules)
    spec.input_layernorm = spec.pre_mlp_layernorm = IdentityOp if is_ours else ours.megatron.Norm
    if is_ours:
        spec.self_attention.submodules.linear_qkv = spec.mlp.submodules.linear_fc1 = ours.megatron.LayerNormLinear
    return spec


def megatrons_linear(mesh):
    """A real layer, split over all ranks: the same first weights and results, and each other's checkpoints."""
    from megatron.core import dist_checkpointing, parallel_state
    from megatron.core.transformer import TransformerConfig, TransformerLayer

    parallel_state.initialize_model_parallel(mesh.size())
    sizes = {"num_layers": 1, "hidden_size": 32, "num_attention_heads": 2, "hidden_dropout": 0, "attention_dropout": 0}
    sizes |= {"tensor_model_parallel_size": mesh.size(), "use_cpu_initialization": True}
    x, mask = torch.randn(6, 2, 32, device=mesh.device_type), torch.ones(1, 1, 6, 6, device=mesh.device_type).triu(1)
    gated = {"gated_linear_unit": True, "activation_func": torch.nn.functional.silu, "add_bias_linear": False}
    renamed = {
        "input_layernorm.": "self_attention.linear_qkv.layer_norm_",
        "pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_",
    }

    def by_our_names(layer):
        names = (
            functools.reduce(lambda name, pair: name.replace(*pair), renamed.items(), name)
            for name, _ in layer.named_parameters()
        )
        return dict(sorted(zip(names, layer.parameters(), strict=True)))

    def moved(source, target):
        folder = [tempfile.mkdtemp()]
        dist.broadcast_object_list(folder)
        metadata = {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
        dist_checkpointing.save(source.sharded_state_dict(metadata=metadata), folder[0])
        target.load_state_dict(dist_checkpointing.load(target.sharded_state_dict(metadata=metadata), folder[0]))
        close(by_our_names(target), by_our_names(source), rtol=0, atol=0)

    for normalization, more in ("RMSNorm", gated), ("LayerNorm", {}):
        config, layers = TransformerConfig(**sizes, **more, normalization=normalization), []
        for is_ours in (False, True):
            torch.manual_seed(1)
            layers.append(TransformerLayer(config, megatrons_spec(is_ours, normalization=normalization)).to(x.device))
        close(*map(by_our_names, layers), rtol=0, atol=0)
        for source, target in layers, layers[::-1]:
            for parameter in source.parameters():
                parameter.data += 0.2 * torch.randn_like(parameter)
            moved(source, target)
        with mock.patch("megatron.core.tensor_parallel.get_cuda_rng_tracker"):
            found = [
                results(lambda *_, f=f: f(x, mask.bool())[0], [x.requires_grad_(), *by_our_names(f).values()])
                for f in layers
            ]
            close(*found, rtol=1e-3, atol=1e-4)
            with torch.no_grad(), te.autocast(recipe=te.DelayedScaling(amax_history_len=2)):
                assert 0 < (layers[1](x, mask.bool())[0] - found[0][0]).norm() < 0.2 * found[0][0].norm()
        marks = ("tensor_model_parallel", "partition_dim", "partition_stride", "allreduce")
        theirs, mine = ([getattr(layer.mlp.linear_fc1.weight, mark) for mark in marks] for layer in layers)
        assert theirs == mine
    moved(layers[1], resumed := TransformerLayer(config, megatrons_spec(True)).to(x.device))
    assert resumed.state_dict()["mlp.linear_fc1.fp8_amax_history"][0, :2].all()
    moved(layers[1], layers[0])
    parallel_state.destroy_model_parallel()


@contextlib.contextmanager
def stand_ins_for_a_gpu():
    """Torch's own fallbacks for its overlapped GEMMs, ours for cuBLAS, and what Megatron asks of CUDA."""
    fallbacks = importlib.import_module("torch.distributed._symmetric_memory")
    collectives = torch.ops._c10d_functional

    def gather(tensor, *rest, bytewise=collectives.all_gather_into_tensor):  # gloo has no FP8
        return collectives.wait_tensor(bytewise(tensor.view(torch.uint8), *rest)).view(tensor.dtype)

    def all_reduce(tensor, _, group_name):
        dist.all_reduce(tensor)
        return tensor

    with (
        mock.patch.object(_parallel, "symmetric_operator", lambda name, group: all_reduce),
        mock.patch.object(_parallel, "symmetric_buffer", lambda size, like, group: like.new_zeros(size)),
        mock.patch("torch.cuda.synchronize"),
        mock.patch.object(collectives, "all_gather_into_tensor", gather),
        mock.patch.object(_gemm, "symmetric_operator", lambda name, group: getattr(fallbacks, f"_{name}_fallback")),
        mock.patch.object(_parallel.Parallel, "check_overlap"),
        mock.patch("torch._scaled_mm", scaled_mm),
        mock.patch.object(torch.ops.aten, "_scaled_mm", scaled_mm),
        mock.patch("torch.cuda.current_device", lambda: "cpu"),
    ):
        yield


# Two processes can share a GPU over gloo, but not over NCCL.
@pytest.mark.parametrize("place", ["emulator", *(pytest.param(p, marks=pytest.mark.gpu) for p in ("gpu", "gpu-gloo"))])
def test_ranks_match_one_process(place, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES", "1")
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
    if place != "emulator":
        torch.cuda.set_device(0)
    if place == "gpu-gloo":  # a new mesh would take NCCL for CUDA
        mesh = DeviceMesh.from_group(dist.group.WORLD, "cuda")
    else:
        mesh = init_device_mesh("cuda" if place == "gpu" else "cpu", (int(size),))
    everywhere = [sharded_tensors, data_parallel, sharded_fp8_weights, patching, sequence_parallel, tensor_parallel]
    on_kernels = [fusing] * (torch.__version__ >= "2.7") + [column_parallel_and_overlaps] * (torch.__version__ >= "2.9")
    has_megatron = bool(importlib.util.find_spec("megatron")) and hasattr(torch.jit, "script")  # which it imports
    on_kernels += [sharded_activations, other_reductions] + [megatron, megatrons_linear] * has_megatron
    checks = {
        "emulator": {"formula": everywhere, "emulator": everywhere + on_kernels},
        "gpu": {"gpu": everywhere + on_kernels},
        "gpu-gloo": {"gpu": [column_parallel_and_overlaps, sharded_activations, other_reductions]},
    }
    for each, those in checks[place].items():
        for check in those:
            needs_gpu = place == "emulator" and check in (
                column_parallel_and_overlaps,
                other_reductions,
                megatron,
                megatrons_linear,
            )
            with installed(each), stand_ins_for_a_gpu() if needs_gpu else contextlib.nullcontext():
                torch.manual_seed(0)
                check(mesh)
    dist.barrier()  # no rank may leave while another still talks to it
    dist.destroy_process_group()
    print("all match")


if __name__ == "__main__":
    main(*sys.argv[1:])
