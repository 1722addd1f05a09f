"""A call over a mesh. Rows stay sharded, whatever is normalised is gathered, and a parameter's gradient is summed."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax._src import dispatch
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from .._spec.operands import OPERANDS, Role, is_column_sum
from .._spec.problem import Problem

MeshAxes = str | tuple[str, ...]
Function = Callable[..., Sequence[Array]]


def _row_shards(problem: Problem, specs: Mapping[str, PartitionSpec]) -> dict[int, MeshAxes]:
    """The mesh axes that each axis of rows is sharded over: x's, or else those of an array of its shape."""
    streamed = (spec for name, spec in specs.items() if OPERANDS[name].role is Role.ELEMENTS)
    found = (
        {axis: names for axis, names in enumerate(spec) if names and axis not in problem.whole_axes}
        for spec in streamed
    )
    return next(filter(None, found), {})


def _spec(problem: Problem, name: str, shards: Mapping[int, MeshAxes]) -> PartitionSpec:
    return PartitionSpec(*[None if axis is None else shards.get(axis) for axis in problem.row_axes_of(name)])


def is_partly_manual(axis_context: Any) -> bool:
    """There JAX tells a partitioning rule no mesh, and without a rule XLA would gather the rows."""
    manual = getattr(axis_context, "manual_axes", ())
    return bool(manual) and set(manual) != set(axis_context.mesh.axis_names)


def is_split(axis_context: Any) -> bool:
    """Whether XLA may divide a call among devices. Inside shard_map it is one device's already."""
    return not getattr(axis_context, "manual_axes", ()) and getattr(axis_context, "num_devices", None) != 1


def needs_devices(primitive: Any) -> None:
    """Otherwise JAX lowers it before it knows the mesh, which custom_partitioning asks for.

    This is the one private name of JAX's that the adapter imports. There is no public one.
    """
    dispatch.prim_requires_devices_during_lowering.add(primitive)


def _on_one_device(
    problem: Problem, on_shards: Function, mesh: Mesh, shards: Mapping[int, MeshAxes], *arrays: Array
) -> tuple[Array, ...]:
    """A parameter's gradient is then summed over the devices that have other rows."""
    # Under the caller's explicit mesh, the sum's addition would get a sharding, which XLA refuses.
    untyped = AbstractMesh(mesh.axis_sizes, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))
    results = []
    with jax.sharding.use_abstract_mesh(untyped):
        for name, result in zip(problem.results, on_shards(*arrays), strict=True):
            over = jax.tree.leaves([names for axis, names in shards.items() if axis not in problem.row_axes_of(name)])
            if over and is_column_sum(name):
                wide = result.astype(jnp.promote_types(result.dtype, "float32"))
                result = jax.lax.psum(wide, tuple(over)).astype(result.dtype)
            results.append(result)
    return tuple(results)


def partitioned(problem: Problem, on_shards: Function) -> Function:
    """For the shardings that XLA works out as it compiles."""
    given = [name for name, _ in problem.operands[: problem.given]]

    def shardings(
        mesh: Mesh, arguments: Sequence[jax.ShapeDtypeStruct], names: Sequence[str]
    ) -> tuple[NamedSharding, ...]:
        return tuple(NamedSharding(mesh, _spec(problem, name, row_shards(arguments))) for name in names)

    def row_shards(arguments: Sequence[jax.ShapeDtypeStruct]) -> dict[int, MeshAxes]:
        return _row_shards(problem, {name: each.sharding.spec for name, each in zip(given, arguments, strict=True)})

    def partition(mesh: Mesh, arguments: Sequence[jax.ShapeDtypeStruct], _: object) -> tuple[object, ...]:
        local = functools.partial(_on_one_device, problem, on_shards, mesh, row_shards(arguments))
        return mesh, local, shardings(mesh, arguments, problem.results), shardings(mesh, arguments, given)

    # An axis that is no axis of rows has a factor of its own.
    factors = {
        name: [f"{name}_{at}" if axis is None else f"rows_{axis}" for at, axis in enumerate(problem.row_axes_of(name))]
        for name, _ in problem.operands
    }
    whole = tuple(factor for each in factors.values() for factor in each if not factor.startswith("rows_"))
    operands, results = (tuple(ArrayMapping(*factors[name]) for name in names) for names in (given, problem.results))
    function = custom_partitioning(lambda *arrays: tuple(on_shards(*arrays)))
    function.def_partition(
        partition,
        infer_sharding_from_operands=lambda mesh, arguments, _: shardings(mesh, arguments, problem.results),
        sharding_rule=SdyShardingRule(operands, results, need_replication_factors=whole),
    )
    return function


def typed_alike(problem: Problem, function: Function, arrays: Mapping[str, Array]) -> Sequence[Array]:
    """Calls it on arrays whose types say how they lie on a mesh, as inside shard_map or with explicit axes."""
    types = {name: jax.typeof(array) for name, array in arrays.items()}
    varying = {name: each.manual_axis_type.varying for name, each in types.items()}
    everywhere = frozenset().union(*varying.values())
    # The transpose of this sums a parameter's gradient.
    given = [
        jax.lax.pcast(array, tuple(sorted(everywhere - varying[name])), to="varying") for name, array in arrays.items()
    ]
    mesh = next((each.sharding.mesh for each in types.values() if each.sharding.mesh.explicit_axes), None)
    if mesh is None:
        return function(*given)
    shards = _row_shards(problem, {name: each.sharding.spec for name, each in types.items()})
    wanted = [NamedSharding(mesh, _spec(problem, name, shards)) for name in problem.results]
    return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=wanted)(*given)  # type: ignore[no-any-return]
