"""Implementations behind one interface. A peer that is not installed, or lacks a case, raises Unavailable."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .workloads import EPS, Function, Workload

Backward = Callable[[Sequence[Tensor]], Sequence[Tensor]]
# Takes the inputs. Returns the outputs and, if it can, a function from their gradients to the inputs'.
Contestant = Callable[..., tuple[Sequence[Tensor], Backward | None]]


class Unavailable(Exception):
    pass


def _module(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise Unavailable(f"{name} is not installed") from error


def by_autograd(function: Function) -> Contestant:
    def run(*inputs: Tensor) -> tuple[Sequence[Tensor], Backward | None]:
        found = function(*inputs)
        outputs = found if isinstance(found, tuple) else (found,)
        if not outputs[0].requires_grad:
            return outputs, None
        leaves = [tensor for tensor in inputs if tensor.requires_grad]
        return outputs, lambda gradients: torch.autograd.grad(outputs, leaves, gradients, retain_graph=True)

    return run


def torch_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], weight, EPS)


def inductor(workload: Workload) -> Contestant:
    torch._dynamo.reset()
    importlib.import_module("torch._inductor.config").autotune_local_cache = False  # type: ignore[attr-defined]
    torch._functorch.config.donated_buffer = False  # backward is run many times
    return by_autograd(torch.compile(workload.formula, fullgraph=True, dynamic=False))


def liger(x: Tensor, *rest: Tensor) -> Any:
    name = "LigerRMSNormFunction" if len(rest) == 1 else "LigerFusedAddRMSNormFunction"
    # Rounding once, and leaving dy intact.
    return getattr(_module("liger_kernel.ops"), name).apply(x, *rest, EPS, 0.0, "gemma", False)


def quack(x: Tensor, *rest: Tensor) -> tuple[Sequence[Tensor], Backward]:
    module, x, (*residual, weight) = _module("quack.rmsnorm"), x.detach(), [tensor.detach() for tensor in rest]
    y, total, rstd = module.rmsnorm_fwd(x, weight, residual=residual[0] if residual else None, eps=EPS, store_rstd=True)

    def backward(gradients: Sequence[Tensor]) -> Sequence[Tensor]:
        dx, dweight, *_ = module.rmsnorm_bwd(total, weight, gradients[0], rstd, *gradients[1:])
        return *[dx] * len(rest), dweight

    return (y, total)[: len(rest)], backward


def flashinfer(dependent_launch: bool) -> Contestant:
    def run(x: Tensor, *rest: Tensor) -> tuple[Sequence[Tensor], None]:
        module, x, weight = _module("flashinfer.norm"), x.detach(), rest[-1].detach()
        if len(rest) == 1:
            return (module.rmsnorm(x, weight, EPS, enable_pdl=dependent_launch),), None
        if not hasattr(module, "fused_add_rmsnorm"):
            raise Unavailable("this FlashInfer has no fused add")
        module.fused_add_rmsnorm(x, rest[0], weight, EPS, enable_pdl=dependent_launch)
        return (x, rest[0]), None

    return run


@functools.cache
def _cudnn_handle() -> Any:
    return _module("cudnn").create_handle()


@functools.cache
def _cudnn_graph(rows: int, cols: int, dtype: torch.dtype, is_backward: bool) -> Callable[..., list[Tensor]]:
    cudnn, handle = _module("cudnn"), _cudnn_handle()
    wide = cudnn.data_type.FLOAT
    graph = cudnn.pygraph(intermediate_data_type=wide, compute_data_type=wide, handle=handle)
    layouts = {"x": (rows, cols, dtype), "weight": (1, cols, dtype), "rstd": (rows, 1, torch.float32)}

    def operand(like: str) -> Any:
        height, width, data_type = layouts[like]
        return graph.tensor(dim=[height, width, 1, 1], stride=[width, 1, 1, 1], data_type=data_type)

    constants = {}
    if is_backward:
        inputs, results = [operand(like) for like in ("x", "x", "weight", "rstd")], ("x", "weight")
        outputs = graph.rmsnorm_backward(
            grad=inputs[0], input=inputs[1], scale=inputs[2], inv_variance=inputs[3], has_dbias=False
        )[:2]
    else:
        inputs, results, eps = [operand("x"), operand("weight")], ("x", "rstd"), torch.full((1, 1, 1, 1), EPS)
        constants[epsilon := graph.tensor_like(eps)] = eps
        training = cudnn.norm_forward_phase.TRAINING
        outputs = graph.rmsnorm(norm_forward_phase=training, input=inputs[0], scale=inputs[1], epsilon=epsilon)
    for output, like in zip(outputs, results, strict=True):
        output.set_output(True).set_data_type(layouts[like][2])
    try:
        graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    except cudnn.cudnnGraphNotSupportedError as error:
        raise Unavailable("cuDNN has no plan for this shape") from error
    workspace = torch.empty(max(graph.get_workspace_size(), 1), dtype=torch.uint8, device="cuda")

    def run(*tensors: Tensor) -> list[Tensor]:
        fresh = [torch.empty(layouts[like][:2], dtype=layouts[like][2], device="cuda") for like in results]
        cudnn.set_stream(handle=handle, stream=torch.cuda.current_stream().cuda_stream)
        graph.execute(
            constants | dict(zip([*inputs, *outputs], [*tensors, *fresh], strict=True)), workspace, handle=handle
        )
        return fresh

    return run


def cudnn(x: Tensor, weight: Tensor) -> tuple[Sequence[Tensor], Backward]:
    x, weight = x.detach(), weight.detach()
    y, rstd = _cudnn_graph(*x.shape, x.dtype, False)(x, weight)

    def backward(gradients: Sequence[Tensor]) -> Sequence[Tensor]:
        dx, dweight = _cudnn_graph(*x.shape, x.dtype, True)(gradients[0], x, weight, rstd)
        return dx, dweight[0]

    return (y,), backward


def peers(workload: Workload) -> dict[str, Contestant]:
    """The peers for the plain norm."""
    return {
        "F.rms_norm": by_autograd(torch_rms_norm),
        "cuDNN": cudnn,
        "QuACK": quack,
        "FlashInfer": flashinfer(False),
        "FlashInfer PDL": flashinfer(True),
        "Liger": by_autograd(liger),
        "Inductor": inductor(workload),
    }
