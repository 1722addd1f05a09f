"""What a release promises: its names, its files, its layers, its examples and its benchmark's check."""

import ast
import copy
import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import cupy_rmsnorm
import cupy_rmsnorm.torch as ours

from .backends import has_gpu

ROOT, DATA = Path(__file__).parent.parent, Path(__file__).with_name("data")
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def run(*command, **options):
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


def public_signatures(module=cupy_rmsnorm):
    for name in sorted(module.__all__):
        value, path = getattr(module, name), f"{module.__name__}.{name}"
        if inspect.ismodule(value):
            yield from public_signatures(value)
            continue
        callables = {path: value if callable(value) else value.apply}
        callables |= {f"{path}.forward": value.forward} if hasattr(value, "forward") else {}
        for label, each in callables.items():
            parameters = [p.replace(annotation=p.empty) for p in inspect.signature(each).parameters.values()]
            yield f"{label}{inspect.Signature(parameters)}"


def test_the_public_names_and_signatures_are_pinned():
    """A release may add lines to the file, and arguments with defaults to a line. Nothing else may change."""
    schemas = [str(getattr(torch.ops.cupy_rmsnorm, name).default._schema) for name in ("norm", "norm_backward")]
    found = [*public_signatures(), *public_signatures(ours), *schemas]
    assert found == (DATA / "public_api.txt").read_text("utf-8").splitlines()


def test_what_version_0_1_saved_still_loads():
    """The file has modules pickled whole, their state dicts, an input and their outputs."""
    saved = torch.load(DATA / "saved_by_0.1.pt", weights_only=False)
    fresh = {
        "RMSNorm": ours.RMSNorm(16, bias=True, weight_offset=1.0, rounding="before_weight"),
        "LayerNorm": ours.LayerNorm(16),
        "FusedRMSNorm": ours.apex.FusedRMSNorm(16),
        "MixedFusedLayerNorm": ours.apex.MixedFusedLayerNorm(16),
        "LayerNormMLP": ours.LayerNormMLP(16, 8, activation="swiglu", device="cpu"),
        "patched": torch.nn.RMSNorm(16, 1e-5),
    }
    assert fresh.keys() == saved["modules"].keys()
    for name, module in fresh.items():
        module.load_state_dict(saved["states"][name], strict=True)
        for each in (module, saved["modules"][name]):
            torch.testing.assert_close(each(saved["x"]), saved["outputs"][name])
    assert type(saved["modules"]["patched"]) is not torch.nn.RMSNorm


# A module may import only those before it.
LAYERS = """
_dtypes _operands _options _problem _layout _tiles _source _launch _plan _driver _cupy _gpu _runtime _formula _memory
_dlpack _kinds _streams _arrays _api caffe2 reference testing __init__ __main__
torch._settings torch._formula torch._unrolled torch._kernels torch._operators torch._vmap torch._sharding
torch._autograd torch._eager torch._route torch._functions torch._modules torch.apex torch._recipe torch._probe
torch._patch torch._mlp._elementwise torch._mlp._parallel torch._mlp._precision torch._mlp._delivery
torch._mlp._function torch._mlp._module torch._mlp.__init__ torch.__init__
"""


def test_imports_point_one_way():
    layers, package = LAYERS.split(), ROOT / "cupy_rmsnorm"
    paths = {".".join(path.relative_to(package).with_suffix("").parts): path for path in package.rglob("*.py")}
    assert sorted(paths) == sorted(layers)
    for name, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level:
                base = [*name.split(".")[: -node.level], *[node.module] * bool(node.module)]
                for alias in node.names:
                    options = (".".join(parts) for parts in ([*base, alias.name], base, [*base, "__init__"]))
                    target = next(option for option in options if option in paths)
                    assert layers.index(target) < layers.index(name), f"{name} imports {target}"
            elif isinstance(node, (ast.Import, ast.ImportFrom)):
                outside = (getattr(node, "module", None) or node.names[0].name).partition(".")[0]
                assert outside != "cupy" and (outside != "torch" or name.startswith("torch.")), (
                    f"{name} imports {outside}"
                )


def test_importing_touches_no_gpu_and_no_torch():
    program = """
import sys, cupy_rmsnorm
assert not {"torch", "cupy"} & set(sys.modules) and cupy_rmsnorm._driver.library.cache_info().misses == 0
import cupy_rmsnorm.torch, torch
assert not torch.cuda.is_initialized() and not {"cupy", "transformers", "cupy_rmsnorm.torch._mlp"} & set(sys.modules)
print("untouched")
"""
    assert "untouched" in run(sys.executable, "-c", program)


def test_the_demo():
    output = run(sys.executable, "-m", "cupy_rmsnorm")
    assert ("NVRTC" if has_gpu() else "running on NumPy") in output
    assert "within one bfloat16 ulp" in output and output.count("GB/s") == 3


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_example_runs_and_every_link_resolves(page, kernel_device):
    text, scope = page.read_text("utf-8"), {}
    for example in re.findall(r"(?s)```python\n(.*?)```", text):
        if kernel_device == "cpu":
            example = example.replace("import cupy as cp", "import numpy as cp").replace('"cuda"', '"cpu"')
            example = example.replace("fp8_autocast()", "fp8_autocast(False)")
        exec(compile(example, page.name, "exec"), scope)
    assert all((page.parent / link).exists() for link in re.findall(r"\]\((?!https?:)([^)#]+)", text))


def test_the_docs_show_the_committed_results():
    from bench import report

    results = json.loads(report.RESULTS.read_text("utf-8"))
    assert all(report.with_tables(page.read_text("utf-8"), results) == page.read_text("utf-8") for page in PAGES)


def test_the_benchmarks_check_fails_on_a_slower_kernel(tmp_path, capsys):
    from bench import __main__, report

    results = json.loads(report.RESULTS.read_text("utf-8"))
    slower = copy.deepcopy(results)
    slower["sections"]["standard"][9]["backward"]["ours"] *= 1.3
    (tmp_path / "slower.json").write_text(json.dumps(slower))
    assert __main__.main(["--check", "--load", str(report.RESULTS)]) == 0
    assert __main__.main(["--check", "--load", str(tmp_path / "slower.json")]) == 1
    assert "MISSED 16384 × 4096 backward, over streaming" in capsys.readouterr().out


@pytest.mark.download
@pytest.mark.parametrize("form", ["sdist", "wheel", "git"])
def test_it_installs_and_runs_outside_the_checkout(form, tmp_path):
    requirement = f"git+{ROOT.as_uri()}"
    if form != "git":
        run(sys.executable, "-m", "build", f"--{form}", "--outdir", tmp_path / "dist", ROOT)
        (requirement,) = (tmp_path / "dist").iterdir()
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    python = tmp_path / "venv" / "bin" / "python"
    run(python, "-m", "pip", "install", "--quiet", requirement)
    assert "within one bfloat16 ulp" in run(python, "-m", "cupy_rmsnorm", cwd=tmp_path)
    kernels = Path(run(python, "-c", "from cupy_rmsnorm._source import KERNELS; print(KERNELS)", cwd=tmp_path).strip())
    assert kernels.is_relative_to(tmp_path) and (kernels.parent / "py.typed").exists()
    assert {path.name for path in kernels.iterdir()} == {path.name for path in (ROOT / "kernels_cu").iterdir()}
