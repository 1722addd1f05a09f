"""The JAX adapter under each transformation, and over a mesh of two devices."""

import functools
import inspect
import pathlib
import re
import subprocess
import sys

import numpy as np
import pytest

import cupy_rmsnorm
from cupy_rmsnorm import reference
from cupy_rmsnorm._runtime import devices

from ..support import mxfp8
from ..support.backends import installed

jax = pytest.importorskip("jax")
jnp, P = jax.numpy, jax.sharding.PartitionSpec
ours = pytest.importorskip("cupy_rmsnorm.jax")
close = functools.partial(jax.tree.map, functools.partial(np.testing.assert_allclose, rtol=2e-4, atol=2e-4))


@pytest.fixture(params=["formula", "emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def place(request):
    """The device that runs the kernels, if any does."""
    jax.clear_caches()
    with (
        installed(request.param) as device,
        jax.default_device(jax.devices("gpu" if request.param == "gpu" else "cpu")[0]),
    ):
        yield device


def randn(*shapes, dtype="float32"):
    random = np.random.default_rng(0)
    return [jnp.asarray(random.standard_normal(shape), dtype) for shape in shapes]


def rms(x, axis=-1):
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis, keepdims=True) + 1e-6)


def layer(x):
    return rms(x - x.mean(-1, keepdims=True))


def length(x):
    return jnp.linalg.norm(x, axis=-1, keepdims=True)


def rotated(y):
    turned = jnp.concatenate([-y[..., 3:6], y[..., :3]], -1)
    return jnp.concatenate([y[..., :6] * COS + turned * SIN, y[..., 6:]], -1)


COS, SIN = np.random.default_rng(1).standard_normal((2, 3, 6), np.float32)


def grouped(x):
    split = x.reshape(*x.shape[:2], 2, -1)
    return rms(split - split.mean((1, 3), keepdims=True), (1, 3)).reshape(x.shape)


# Of x, another array of its shape, a weight and a scale for each sample: ours, and written out.
CASES = {
    "plain": (lambda x, o, w, s: ours.rms_norm(x, w), lambda x, o, w, s: rms(x) * w),
    "add": (lambda x, o, w, s: ours.add_rms_norm(x, o, w), lambda x, o, w, s: (rms(x + o) * w, x + o)),
    "layer, silu": (
        lambda x, o, w, s: ours.layer_norm(x, w, s, weight_offset=1, post_activation="silu"),
        lambda x, o, w, s: jax.nn.silu(layer(x) * (1 + w) + s),
    ),
    "gate first": (
        lambda x, o, w, s: ours.gated_rms_norm(x, o, w, gate_first=True, activation="sigmoid"),
        lambda x, o, w, s: rms(x * jax.nn.sigmoid(o)) * w,
    ),
    "rotary": (lambda x, o, w, s: ours.rotary_rms_norm(x, COS, SIN, w), lambda x, o, w, s: rotated(rms(x) * w)),
    "rotated first": (
        lambda x, o, w, s: ours.rotary_rms_norm(x, COS, SIN, w, rotate_first=True),
        lambda x, o, w, s: rms(rotated(x)) * w,
    ),
    "modulated": (
        lambda x, o, w, s: ours.add_modulated_norm(x, o, s, w, x_scale=2 * s, centered=True),
        lambda x, o, w, s: (layer(o + 2 * s * x) * (1 + s) + w, o + 2 * s * x),
    ),
    "groups": (
        lambda x, o, w, s: ours.group_norm(x, 2, w, 2 * w, channel_axis=-1, post_activation="silu"),
        lambda x, o, w, s: jax.nn.silu(grouped(x) * w + 2 * w),
    ),
    "a first layer": (lambda x, o, w, s: ours.add_rms_norm(x, None, w), lambda x, o, w, s: (rms(x) * w, x)),
    "centred gate": (
        lambda x, o, w, s: ours.gated_rms_norm(x, o, w, centered=True, activation="swish"),
        lambda x, o, w, s: layer(x) * w * jax.nn.silu(o),
    ),
    "L2": (lambda x, o, w, s: ours.l2_norm(x, eps=0.5), lambda x, o, w, s: x / jnp.sqrt(length(x) ** 2 + 0.5)),
    "L2, clamped in some rows": (
        lambda x, o, w, s: ours.l2_norm(x, eps=2.5, clamp=True),
        lambda x, o, w, s: x / jnp.maximum(length(x), 2.5),
    ),
    "first axis": (lambda x, o, w, s: ours.rms_norm(x, s, axis=0), lambda x, o, w, s: rms(x, 0) * s),
}
SHAPES = (4, 3, 8), (4, 3, 8), (8,), (4, 1, 8)


def loss_of(function):
    return lambda *arrays: sum(jnp.sin(each).sum() for each in jax.tree.leaves(function(*arrays)))


def gradients(function):
    return jax.grad(loss_of(function), (0, 1, 2, 3))


def both(name, transform, *arrays):
    return [jax.jit(transform(function))(*arrays) for function in CASES[name]]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(3)
def test_results_gradients_and_tangents(place, name):
    def everything(f):
        return lambda *a: (f(*a), gradients(f)(*a), jax.jvp(f, a, tuple(map(jnp.cos, a)))[1])

    close(*both(name, everything, *randn(*SHAPES)))
    if getattr(place, "launched", None) is not None:
        assert sum("backward" in kernel for kernel in place.launched) >= 2


@pytest.mark.parametrize("name", ["plain", "modulated", "groups"])
@pytest.mark.sampled(3)
def test_every_derivative_sees_eps(place, name):
    """These rows' mean square is about eps, so a derivative that finds rstd again with another is far off."""

    def derivatives(f):
        def tangents(g):
            return lambda *a: jax.jvp(g, a, tuple(jnp.flip(each, 0) for each in a))[1]

        return lambda *a: [g(*a) for g in (gradients(f), tangents(f), tangents(gradients(f)), gradients(tangents(f)))]

    x, other, *parameters = randn(*SHAPES)
    found, wanted = both(name, derivatives, x / 1000, other / 1000, *parameters)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        assert np.linalg.norm(a - b) <= 1e-3 * np.linalg.norm(b)


def scanned(f):
    def run(x, *rest):
        step = jax.checkpoint(lambda x, _: (jax.tree.leaves(f(x, *rest))[0], None))
        return jax.lax.scan(step, x, length=2)[0]

    return run


def ensemble(f):
    """Each member has its own weight, and all share the rest."""
    return lambda x, o, w, s: jax.vmap(f, (None, None, 1, None))(x, o, jnp.stack([w, 2 - w], 1), s)


TRANSFORMS = {
    "grad of scan of checkpoint": lambda f: gradients(scanned(f)),
    "grad of vmap": lambda f: gradients(ensemble(f)),
    "vmap of grad": lambda f: (
        lambda x, *rest: jax.vmap(gradients(f), (0, None, None, None))(jnp.stack([x, x**2]), *rest)
    ),
    "jacfwd": lambda f: jax.jacfwd(f, 2),
    "hessian": lambda f: jax.hessian(loss_of(f), 2),
    "grad of grad": lambda f: gradients(lambda *a: jax.tree.map(lambda g: g / 8, gradients(f)(*a))),
    "grad of jvp": lambda f: gradients(lambda *a: jax.jvp(f, a, a)[1]),
}


@pytest.mark.parametrize("place", ["emulator", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.sampled(2)
def test_transformations_combine(place, transform):
    found, wanted = both("modulated", TRANSFORMS[transform], *randn(*SHAPES))
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        assert np.linalg.norm(a - b) <= 1e-3 * np.linalg.norm(b)


def test_without_jit_and_with_a_workspace(place):
    x, weight = randn((1100, 520), (520,))
    close(*(jax.grad(lambda w, f=f: f(x, w)[:, 0].sum())(weight) for f in (ours.rms_norm, lambda x, w: rms(x) * w)))
    with jax.disable_jit():
        close(ours.rms_norm([[3.0, 4.0]], axis=None), rms(np.float32([[3, 4]])))
    assert not jax.grad(lambda w: ours.rms_norm(x[:0], w).sum())(weight).any()


def test_it_rounds_as_the_array_api_does(place):
    x, residual, scale, weight = randn((6, 128), (6, 128), (6, 128), (128,), dtype="bfloat16")
    for name, arrays, options in (
        ("rms_norm", (x * 1e30, weight), {"rounding": "before_weight"}),
        ("add_modulated_norm", (x, residual, scale, scale), {"x_scale": weight, "stepwise": True}),
        ("rotary_rms_norm", (x, scale[:, :32], residual[:, :32]), {"rotary_dim": 64, "interleaved": True}),
    ):
        found = jax.jit(functools.partial(getattr(ours, name), **options))(*arrays)
        for a, b in zip(*map(jax.tree.leaves, (found, getattr(reference, name)(*arrays, **options))), strict=True):
            assert a.dtype == x.dtype and np.mean(np.asarray(a) == b.astype(np.float32).astype(x.dtype)) > 0.99
    data, scales, total = jax.jit(functools.partial(ours.rms_norm_fp8, block_size=64, power_of_two=True))(x, weight)
    exact = reference.rms_norm_fp8(x, weight, block_size=64, power_of_two=True)
    assert total is None and np.array_equal(scales, exact.scale)
    assert np.mean(np.asarray(data) == exact.data.astype(np.float32).astype(jnp.float8_e4m3fn)) > 0.99


def test_bad_arguments_are_refused_while_tracing():
    x, table = jnp.ones((2, 8)), jnp.ones(8)
    with pytest.raises(ValueError) as of_arrays:
        cupy_rmsnorm.rms_norm(np.asarray(x), np.ones(7, np.float32))
    with pytest.raises(ValueError) as traced:
        jax.eval_shape(ours.rms_norm, x, table[:7])
    assert str(traced.value) == str(of_arrays.value)
    for call, message in (
        (lambda: ours.rms_norm(x, out=x), "takes no out"),
        (lambda: ours.rms_norm(None), "x is a NoneType"),
        (lambda: ours.rms_norm(x.astype(int)), "x has dtype int32"),
        (lambda: ours.rms_norm(x, out_dtype="float64"), "jax_enable_x64"),
        (lambda: jax.grad(lambda cos: ours.rotary_rms_norm(x, cos, table).sum())(table), "cos needs a gradient"),
        (lambda: jax.grad(lambda x: ours.rms_norm_fp8(x).scale.sum())(x), "no gradient"),
    ):
        with pytest.raises(TypeError, match=message):
            jax.eval_shape(call)
    assert "residual_out" not in inspect.signature(ours.add_rms_norm).parameters


def test_a_fault_in_a_launch_is_an_error(monkeypatch):
    def launch(*_):
        raise RuntimeError("the launch failed")

    jax.clear_caches()
    with installed("emulator") as device, jax.default_device(jax.devices("cpu")[0]):
        monkeypatch.setattr(device, "kernel", lambda variant: launch)
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="the launch failed"):
            jax.jit(ours.rms_norm)(jnp.ones((2, 8))).block_until_ready()
        monkeypatch.undo()
        devices.clear_caches()
        close(ours.rms_norm(jnp.ones((2, 8))), np.ones((2, 8)))


@pytest.mark.parametrize(("where", "kind"), [("emulator", "Auto"), ("emulator", "Explicit"), ("formula", "Explicit")])
def test_over_a_mesh(where, kind):
    jax.clear_caches()
    mesh = jax.make_mesh((2,), ("d",), (getattr(jax.sharding.AxisType, kind),), devices=jax.devices("cpu"))
    arrays, (fused, written_out) = randn(*SHAPES), CASES["modulated"]
    wanted = jax.jit(lambda *a: (written_out(*a), gradients(written_out)(*a)))(*arrays)
    with installed(where), jax.set_mesh(mesh):
        for spec in P("d"), P(None, None, "d"):
            specs = spec, spec, P(), spec
            given = [jax.device_put(np.asarray(a), s) for a, s in zip(arrays, specs, strict=True)]
            compiled = jax.jit(lambda *a: (fused(*a), gradients(fused)(*a))).lower(*given).compile()
            close(found := compiled(*given), wanted)
            if spec == P("d"):
                assert found[0][0].sharding.spec[0] == found[1][0].sharding.spec[0] == "d"
                assert "all-gather" not in compiled.as_text()
                mapped = jax.shard_map(fused, in_specs=specs, out_specs=spec)
                close(jax.jit(lambda *a, f=mapped: (f(*a), gradients(f)(*a)))(*given), wanted)
                per_sample = jax.vmap(jax.grad(lambda x, w: jnp.sin(ours.rms_norm(x, w)).sum(), 1), (0, None))
                whole = jax.grad(lambda w: jnp.sin(rms(np.asarray(arrays[0])) * w).sum())(np.asarray(arrays[2]))
                close(jax.jit(per_sample)(given[0], given[2]).sum(0), whole)


def test_a_shard_map_over_part_of_a_mesh_says_that_it_runs_the_formula():
    jax.clear_caches()
    mesh = jax.make_mesh((1, 2), ("outer", "inner"), (jax.sharding.AxisType.Auto,) * 2, devices=jax.devices("cpu"))
    x = np.asarray(randn((4, 8))[0])
    with installed("emulator"), jax.set_mesh(mesh), pytest.warns(UserWarning, match="runs its formula"):
        mapped = jax.shard_map(ours.rms_norm, in_specs=P("outer"), out_specs=P("outer"), axis_names={"outer"})
        close(jax.jit(mapped)(jax.device_put(x, P("outer", "inner"))), rms(x))


@pytest.mark.parametrize("scale_format", ["e8m0", "e8m0_tiled"])
def test_e8m0_scales(place, scale_format):
    # On XLA's threads of a CPU subnormal numbers are zeros, and the kernels scale an infinity by one.
    y = mxfp8.edges()[[0, 1, 2, 3, 7, 9] if place else [0, 1, 2, 3, 7, 8, 9]]
    found = jax.jit(functools.partial(ours.rms_norm_fp8, block_size=32, scale_format=scale_format))(
        np.zeros_like(y), None, y
    )
    data, scales = mxfp8.quantised(y)
    np.testing.assert_array_equal(np.asarray(found.data).astype(np.float64), data)
    np.testing.assert_array_equal(found.scale, scales if scale_format == "e8m0" else mxfp8.in_tiles(scales))


# ---- Stored programs.


@pytest.mark.parametrize("where", ["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_new_process_runs_stored_programs(where, tmp_path):
    for step in ("store", "load"):
        command = [sys.executable, "-m", "tests.support.stored_jax_programs", where, step, str(tmp_path)]
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=200)
        assert done.returncode == 0 and f"{step}: done" in done.stdout, done.stdout[-4000:]


def exported(function, *arrays, **options):
    return jax.export.export(jax.jit(function), disabled_checks=ours.export_checks(), **options)(*arrays)


def test_a_workspace_that_does_not_fit_this_gpu_is_an_error():
    jax.clear_caches()
    x, weight = randn((3, 20000), (20000,))
    with jax.default_device(jax.devices("cpu")[0]):
        with installed("emulator"):
            program = exported(ours.rms_norm, x, weight, platforms=["cpu"])
            close(program.call(np.asarray(x), np.asarray(weight)), rms(x) * weight)
        for where, message in ("emulator-staged", "needs a workspace of"), ("formula", "a CPU has none"):
            with installed(where), pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
                program.call(np.asarray(x), np.asarray(weight)).block_until_ready()


def test_what_cannot_be_exported_with_kernels_says_that_it_runs_the_formula():
    jax.clear_caches()
    mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    x, options = np.asarray(randn((4, 8))[0]), {"platforms": ["cpu"]}
    spread = jax.device_put(x, jax.NamedSharding(mesh, P("d")))
    with installed("emulator"), jax.default_device(jax.devices("cpu")[0]):
        assert "@cupy_rmsnorm" in exported(ours.rms_norm, x, platforms=["cuda"]).mlir_module()
        with pytest.warns(UserWarning, match="with symbolic sizes"):
            program = exported(
                ours.rms_norm, jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 8"), x.dtype), **options
            )
        close(program.call(x), rms(x))
        with pytest.warns(UserWarning, match="over several devices"):
            close(exported(ours.rms_norm, spread, **options).call(spread), rms(x))
        mapped = exported(jax.shard_map(ours.rms_norm, mesh=mesh, in_specs=P("d"), out_specs=P("d")), spread, **options)
        assert "@cupy_rmsnorm" in mapped.mlir_module()
        close(mapped.call(spread), rms(x))


def test_the_handlers_numbers_are_those_of_xlas_header():
    header = pathlib.Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    numbers = {name: int(number) for name, number in re.findall(r"XLA_FFI_(\w+) = (\d+),", header)}
    dtypes = [numbers[f"DataType_{name}"] for name in ("U8", "F16", "F32", "F64", "BF16", "F8E5M2", "F8E4M3FN")]
    others = ("Extension_Metadata", "ExecutionStage_EXECUTE", "AttrType_STRING", "Error_Code_UNKNOWN")
    ffi = ours._ffi
    assert dtypes == list(ffi._DTYPES)
    assert [numbers[name] for name in others] == [ffi._METADATA, ffi._EXECUTE, ffi._STRING, ffi._UNKNOWN_ERROR]
    functions = re.findall(r"^ +_XLA_FFI_API_STRUCT_FIELD\(XLA_FFI_(\w+)\)", header, re.MULTILINE)
    assert (functions[0], functions[4]) == ("Error_Create", "Stream_Get")


def test_it_imports_no_torch():
    program = "import sys, cupy_rmsnorm.jax; sys.exit(bool({'torch', 'cupy'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.parametrize("stand_in", ["None", "types.SimpleNamespace(__version_info__=(0, 6), __version__='0.6')"])
def test_a_jax_that_is_missing_or_too_old_is_named(stand_in):
    program = f"import sys, types; sys.modules['jax'] = {stand_in}; import cupy_rmsnorm.jax"
    assert "needs Python 3.11" in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
