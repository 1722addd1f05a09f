"""Two primitives. `run` is any call in either direction. `tangent` is forward's derivative, and its transpose is a run.

Their own derivatives come from the formula, which finds the statistics again from x.
"""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from .._runtime import devices
from .._spec.batching import JoinedChannels, batched_call
from .._spec.operands import (
    ARGUMENTS,
    OPERANDS,
    Role,
    forward_results,
    gradient_names,
    is_column_sum,
    saved_for_backward,
)
from .._spec.options import Options
from .._spec.steps.residual import Residual
from ._call import NamedCall
from ._formula import JaxFormula
from ._launch import emit
from ._sharding import is_partly_manual, is_split, needs_devices, partitioned, typed_alike

run, tangent = Primitive("cupy_rmsnorm"), Primitive("cupy_rmsnorm_tangent")


def normalize(options: Options, given: Mapping[str, object], results: tuple[str, ...]) -> dict[str, Array]:
    arrays = {name: _array(name, each) for name, each in given.items() if each is not None or name == "x"}
    problem = NamedCall(options, tuple(arrays), results).problem([*arrays.values()])
    for name, spec in problem.fresh:
        if jax.dtypes.canonicalize_dtype(spec.dtype) != spec.dtype:
            raise TypeError(f"{name} would have dtype {spec.dtype}, which needs jax_enable_x64")
    call = NamedCall(options._replace(axis=problem.axes), tuple(arrays), results)
    return dict(zip(results, typed_alike(problem, functools.partial(run.bind, call=call), arrays), strict=True))


def _array(name: str, value: object) -> Array:
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError):
        raise TypeError(f"{ARGUMENTS.get(name, name)} is a {type(value).__name__}; it must be an array") from None


def _bound(options: Options, arrays: Mapping[str, Array], results: Sequence[str]) -> dict[str, Array]:
    found = run.bind(*arrays.values(), call=NamedCall(options, tuple(arrays), tuple(results)))
    return dict(zip(results, found, strict=True))


def _typed(like: ShapedArray, shape: Sequence[int], dtype: DTypeLike) -> ShapedArray:
    sharding = like.sharding.update(spec=PartitionSpec(*[None] * len(shape)))
    typed: ShapedArray = like.update(shape=tuple(shape), dtype=jnp.dtype(dtype), weak_type=False, sharding=sharding)
    return typed


def _by_formula(*arrays: Array, call: NamedCall) -> list[Array]:
    return JaxFormula(call.problem(arrays), call.named(arrays)).results()


def _differentiated(
    formula: Callable[..., list[Array]], primals: Sequence[Array], tangents: Sequence[object], **parameters: object
) -> Any:
    return jax.jvp(functools.partial(formula, **parameters), tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))


# ---- run.


def _result_types(*types: ShapedArray, call: NamedCall) -> list[ShapedArray]:
    return [_typed(types[0], spec.shape, spec.dtype) for _, spec in call.problem(types).fresh]


def _lowered(platform: str, context: mlir.LoweringRuleContext, *values: object, call: NamedCall) -> Any:
    problem, function = call.problem(context.avals_in), functools.partial(_by_formula, call=call)
    has_kernels = platform == "cuda" or (platform == "cpu" and devices.has_kernels(devices.HOST))
    if has_kernels and (reason := _why_no_kernels(context)):
        warnings.warn(f"{reason}, cupy_rmsnorm runs its formula", stacklevel=1)
    elif has_kernels and 0 not in problem["x"].shape:
        function = functools.partial(emit, call, platform)
        if is_split(context.module_context.axis_context):
            function = partitioned(problem, function)  # type: ignore[assignment]
    return mlir.lower_fun(function, multiple_results=True)(context, *values)


def _why_no_kernels(context: mlir.LoweringRuleContext) -> str | None:
    module = context.module_context
    if is_partly_manual(module.axis_context):
        return "in a shard_map over only some of the mesh's axes"
    if module.lowering_parameters.for_export and is_split(module.axis_context):
        return "in an export over several devices, outside shard_map"  # a partitioning rule cannot be stored
    if any(jax.export.is_symbolic_dim(size) for each in context.avals_in for size in each.shape):  # type: ignore[attr-defined]
        return "with symbolic sizes"  # the workspace needs a size
    return None


def _run_jvp(primals: Sequence[Array], tangents: Sequence[object], *, call: NamedCall) -> object:
    if call.backward:
        return _differentiated(_by_formula, primals, tangents, call=call)
    arrays, moving = call.named(primals), {n: t for n, t in call.named(tangents).items() if type(t) is not ad.Zero}
    if call.options.fp8:
        raise TypeError("rms_norm_fp8 has no gradient; pass its inputs through jax.lax.stop_gradient")
    for name in (name for name in moving if OPERANDS[name].role is Role.TABLE):
        raise TypeError(f"{name} needs a gradient, and the tables of a rotation get none; use jax.lax.stop_gradient")
    found = arrays | _bound(call.options, arrays, forward_results(call.options, arrays, statistics=True))
    saved = {name: found[source] for name, source in saved_for_backward(call.options, arrays).items()}
    sources = {"dx_dtype": "x", "dresidual_dtype": "residual", "out_dtype": "y"}
    dtypes: Any = {option: found[name].dtype.name for option, name in sources.items() if name in found}
    options = call.options._replace(**dtypes)
    linear = NamedCall(options, tuple(saved), forward_results(options, arrays))
    changes = dict(
        zip(linear.results, tangent.bind(*saved.values(), *moving.values(), call=linear, of=tuple(moving)), strict=True)
    )
    zeros = {name: ad.Zero(jax.typeof(found[name]).to_tangent_aval()) for name in call.results}
    return [found[name] for name in call.results], [changes.get(name, zeros[name]) for name in call.results]


def _batched(
    primitive: Primitive,
    arrays: Sequence[Array],
    axes: Sequence[int | None],
    *,
    call: NamedCall,
    **more: tuple[str, ...],
) -> tuple[list[Array], list[int]]:
    """A tangent, which follows the operands, is treated as its operand is."""
    names = [*call.given, *more.get("of", ())]
    size = next(array.shape[axis] for array, axis in zip(arrays, axes, strict=True) if axis is not None)
    if call.options.groups:
        return _batched_groups(functools.partial(primitive.bind, **more), call, names, arrays, axes, size)
    varying = {name for name, axis in zip(names, axes, strict=True) if axis is not None}
    ranks = {name: array.ndim - 1 if name in varying else array.ndim for name, array in zip(names, arrays, strict=True)}
    options, indices = batched_call(call.options, ranks, varying, call.results)
    given, shapes = [], {}
    for name, array, axis in zip(names, arrays, axes, strict=True):
        if name in indices:
            array = _batch_first(array, axis, size)
            shapes[f"d{name}"], array = array.shape, array[indices[name]]
        given.append(array)
    found = primitive.bind(*given, call=dataclasses.replace(call, options=options), **more)
    found = [
        each.reshape(shapes[name]) if is_column_sum(name) else each
        for name, each in zip(call.results, found, strict=True)
    ]
    return found, [0] * len(found)


def _batch_first(array: Array, axis: int | None, size: int) -> Array:
    """An array that has no batch axis is repeated along a new one."""
    return jnp.broadcast_to(array, (size, *array.shape)) if axis is None else jnp.moveaxis(array, axis, 0)


def _batched_groups(
    bind: Callable[..., list[Array]],
    call: NamedCall,
    names: Sequence[str],
    arrays: Sequence[Array],
    axes: Sequence[int | None],
    size: int,
) -> tuple[list[Array], list[int]]:
    rank = arrays[0].ndim if axes[0] is None else arrays[0].ndim - 1  # x's, without the batch
    joined = JoinedChannels(call.options, rank, size)
    given = []
    for name, array, axis in zip(names, arrays, axes, strict=True):
        array = _batch_first(array, axis, size)
        given.append(joined.merged(name, jnp.moveaxis(array, 0, joined.axis_of(name))))
    found = bind(*given, call=dataclasses.replace(call, options=joined.options))
    return [*map(joined.split, call.results, found)], [*map(joined.axis_of, call.results)]


# ---- tangent. Its operands are what backward would take, and then the tangents of forward's inputs that `of` names.


def _tangent_types(x: ShapedArray, *_: ShapedArray, call: NamedCall, of: tuple[str, ...]) -> list[ShapedArray]:
    return [_typed(x, x.shape, str(call.options.out_dtype) if name == "y" else x.dtype) for name in call.results]


def _tangents(*arrays: Array, call: NamedCall, of: tuple[str, ...], on_kernels: bool = True) -> list[Array]:
    x, saved = arrays[0], call.named(arrays)
    dy = jax.ShapeDtypeStruct(x.shape, call.options.out_dtype)
    problem = NamedCall(call.options, (*saved, "dy"), ("dx",)).problem([*saved.values(), dy])
    formula = JaxFormula(problem, saved)
    given = formula.widened()
    changes = {name: jnp.zeros_like(each) for name, each in given.items()}
    changes |= {name: formula.aligned(name, each) for name, each in zip(of, arrays[len(saved) :], strict=True)}
    # The saved x is the total, so its tangent takes in those of the add's operands.
    changes["x"] = Residual().before_norm_tangent(formula, changes["x"], changes)
    changes.pop("residual", None)
    if on_kernels:  # xhat's Jacobian is symmetric, so the backward kernel applies it
        values, dvalues = jax.jvp(lambda operands: JaxFormula(problem, operands).values(), [given], [changes])
        statistics: dict[str, Array] = {name: saved[name] for name in ("rstd", "mean") if name in saved}
        dxhat = _bound(call.options.bare, {"x": values, "dy": dvalues, **statistics}, ("dx",))["dx"]
        xhat = (values - given.get("mean", 0)) * given["rstd"]
        change = jax.jvp(
            lambda xhat, operands: JaxFormula(problem, operands).y_from(xhat), [xhat, given], [dxhat, changes]
        )[1]
    else:
        change = jax.jvp(formula.y, [given], [changes])[1]
    return [change.astype(dy.dtype), changes["x"].astype(x.dtype)][: len(call.results)]


def _transposed(
    cotangents: Sequence[object], *arrays: object, call: NamedCall, of: tuple[str, ...]
) -> list[Array | None]:
    given = call.named(arrays) | {"dy": ad.instantiate_zeros(cotangents[0])}
    if "total" in call.results and type(cotangents[1]) is not ad.Zero:
        given["dtotal"] = cotangents[1]
    is_unknown = [*map(ad.is_undefined_primal, arrays[len(call.given) :])]
    names = gradient_names(call.options, of, is_unknown, given)
    found = _bound(call.options, given, [*dict.fromkeys(filter(None, names))])
    return [None] * len(call.given) + [found.get(name or "") for name in names]


@functools.lru_cache(maxsize=1024)
def _compiled(primitive: Primitive, **parameters: object) -> Callable[..., list[Array]]:
    return jax.jit(functools.partial(primitive.bind, **parameters))


def _eagerly(primitive: Primitive, *arrays: Array, **parameters: object) -> list[Array]:
    with jax.disable_jit(False):
        return _compiled(primitive, **parameters)(*arrays)


for _primitive in (run, tangent):
    _primitive.multiple_results = True
    needs_devices(_primitive)
    _primitive.def_impl(functools.partial(_eagerly, _primitive))
    batching.primitive_batchers[_primitive] = functools.partial(_batched, _primitive)
run.def_abstract_eval(_result_types)
tangent.def_abstract_eval(_tangent_types)
mlir.register_lowering(run, functools.partial(_lowered, "other"))
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(run, functools.partial(_lowered, _platform), _platform)
mlir.register_lowering(tangent, mlir.lower_fun(_tangents, multiple_results=True))
ad.primitive_jvps[run] = _run_jvp
ad.primitive_jvps[tangent] = functools.partial(_differentiated, functools.partial(_tangents, on_kernels=False))
ad.primitive_transposes[tangent] = _transposed
