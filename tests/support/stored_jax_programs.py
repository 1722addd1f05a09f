"""A program that stores JAX programs in each way, or that loads them having only imported the adapter."""

import contextlib
import pathlib
import pickle
import sys

import jax
import numpy as np
from jax.experimental import serialize_executable
from jax.experimental.compilation_cache import compilation_cache

import cupy_rmsnorm.jax as ours


def both_ways(x, weight):
    """With this many rows, backward needs a workspace."""
    y, pull = jax.vjp(lambda *arrays: ours.rms_norm(*arrays, weight_offset=1.0), x, weight)
    return y, *pull(x * x)


def check(found, x, weight):
    x = x.astype(np.float64)
    rstd = 1 / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)
    g = x * x * (1 + weight)
    wanted = x * rstd * (1 + weight), rstd * (g - x * rstd**2 * (g * x).mean(-1, keepdims=True)), (x**3 * rstd).sum(0)
    for a, b in zip(found, wanted, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-3)


def main(step, folder, devices):
    random, hits = np.random.default_rng(0), []
    arrays = random.standard_normal((1100, 520), np.float32), random.standard_normal(520, np.float32)
    if step == "store":
        program = jax.export.export(jax.jit(both_ways), disabled_checks=ours.export_checks())(*arrays)
        assert "@cupy_rmsnorm" in program.mlir_module()
        (folder / "exported").write_bytes(program.serialize())
        compiled = jax.jit(both_ways).lower(*arrays).compile()
        (folder / "executable").write_bytes(pickle.dumps(serialize_executable.serialize(compiled)))
    else:
        stored = pickle.loads((folder / "executable").read_bytes())
        executable = serialize_executable.deserialize_and_load(*stored, execution_devices=devices[:1])
        for _ in range(3):  # later runs replay a CUDA graph
            check(executable(*arrays), *arrays)
        check(jax.export.deserialize(bytearray((folder / "exported").read_bytes())).call(*arrays), *arrays)

    compilation_cache.reset_cache()
    jax.config.update("jax_compilation_cache_dir", str(folder / "cache"))
    jax.monitoring.register_event_listener(lambda name, **_: hits.append(name) if name.endswith("cache_hits") else None)
    mesh = jax.make_mesh((len(devices),), ("d",), (jax.sharding.AxisType.Auto,), devices=devices)
    shardings = jax.NamedSharding(mesh, jax.P("d")), jax.NamedSharding(mesh, jax.P())
    check(jax.jit(both_ways, in_shardings=shardings)(*arrays), *arrays)
    assert bool(hits) == (step == "load")
    print(f"{step}: done")


if __name__ == "__main__":
    where, step, folder = sys.argv[1:]
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
    with contextlib.ExitStack() as stack:
        if where == "emulator":
            from .backends import installed

            jax.config.update("jax_platforms", "cpu")
            stack.enter_context(installed(where))
        main(step, pathlib.Path(folder), jax.devices())
