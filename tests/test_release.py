"""What a release promises: its names, its files, its layers and its examples."""

import ast
import enum
import importlib
import importlib.util
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import cupy_rmsnorm
import cupy_rmsnorm.torch as ours

from .support.backends import has_gpu
from .support.models import timm

ROOT, DATA = Path(__file__).parent.parent, Path(__file__).with_name("data")
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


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
        if isinstance(value, enum.EnumMeta):
            yield f"{path}: {' '.join(value.__members__)}"
            continue
        callables = {path: value if callable(value) else value.apply}
        callables |= {f"{path}.forward": value.forward} if hasattr(value, "forward") else {}
        for label, each in callables.items():
            parameters = [p.replace(annotation=p.empty) for p in inspect.signature(each).parameters.values()]
            yield f"{label}{inspect.Signature(parameters)}"


def jax_signatures():
    import cupy_rmsnorm.jax

    return public_signatures(cupy_rmsnorm.jax)


def test_the_public_names_and_signatures_are_pinned():
    """A release may add lines to the file, and arguments with defaults to a line. Nothing else may change."""
    importlib.import_module("cupy_rmsnorm.torch.te")  # it registers the last operator
    operators = ("norm", "norm_backward", "run", "block", "norm_linear")
    schemas = [str(getattr(torch.ops.cupy_rmsnorm, name).default._schema) for name in operators]
    found = [*public_signatures(), *public_signatures(ours), *jax_signatures(), *schemas]
    assert found == (DATA / "public_api.txt").read_text("utf-8").splitlines()


# Each folder, and the others that it may import from. The top level may import any.
FOLDERS = {
    "_help": "",
    "_spec": "_help",
    "_plan": "_spec",
    "_runtime": "_spec _plan",
    "_arrays": "_help _spec _plan _runtime",
    "_api": "_help _spec _arrays",
    "jax": "_help _spec _plan _runtime _api",
    "torch._dispatch": "_spec _plan _runtime",
    "torch._recognise": "_spec torch._dispatch",
    "torch._decode": "_spec _runtime torch._dispatch",
    "torch._fusion": "_spec torch._dispatch torch._recognise torch._decode",
    "torch._capture": "_spec torch._dispatch torch._recognise torch._decode torch._fusion",
    "torch._stored": "torch._dispatch torch._fusion",
    "torch._stand_ins": "torch._dispatch",
    "torch.flash_attn": "_help torch._stand_ins",
    "torch.mamba": "_help torch._dispatch torch._stand_ins",
    "torch.fla": "_help _spec torch._dispatch torch._stand_ins torch.mamba",
    "torch._patch": "_help _spec torch._dispatch torch._recognise torch._decode torch._fusion torch._capture "
    "torch._stored torch.flash_attn torch.mamba torch.fla",
    "torch._mlp": "_help _spec _plan _runtime torch._dispatch torch._stored",
    "torch": "_help _spec torch._dispatch torch._stored torch._patch torch._mlp torch.flash_attn torch.mamba torch.fla",
}
WITH_PRIVATE_NAMES = ("internals", "_internals", "dynamo")
PACKAGE = ROOT / "cupy_rmsnorm"


def folder_of(parts):
    return next((folder for folder in (".".join(parts[:2]), ".".join(parts[:1])) if folder in FOLDERS), None)


def nodes_of_each_file():
    for path in PACKAGE.rglob("*.py"):
        parts = path.relative_to(PACKAGE).with_suffix("").parts
        yield from ((parts, node) for node in ast.walk(ast.parse(path.read_text("utf-8"))))


def test_no_folders_import_each_other_in_a_circle():
    for number, allowed in enumerate(FOLDERS.values()):
        assert set(allowed.split()) <= set([*FOLDERS][:number])
    on_disk = {".".join(path.parent.relative_to(PACKAGE).parts) for path in PACKAGE.glob("torch/_*/__init__.py")}
    assert on_disk <= FOLDERS.keys()


def test_imports_follow_the_folders():
    for parts, node in nodes_of_each_file():
        home = folder_of(parts)
        if isinstance(node, ast.ImportFrom) and node.level:
            for alias in node.names:
                target = folder_of([*parts[: -node.level], *filter(None, (node.module or "").split(".")), alias.name])
                assert home in (None, target) or target in FOLDERS[home].split(), f"{parts} imports {target}"
        elif isinstance(node, (ast.Import, ast.ImportFrom)):
            outside = (getattr(node, "module", None) or node.names[0].name).partition(".")[0]
            assert outside != "cupy" and (outside not in ("torch", "jax") or parts[0] == outside), (
                f"{parts} imports {outside}"
            )


def test_torchs_private_names_are_in_one_file_of_each_folder():
    private = re.compile(r"(torch|forward_ad|tensor|array|x)(\.\w+)*\._[a-zA-Z]")
    for parts, node in nodes_of_each_file():
        if isinstance(node, (ast.Attribute, ast.Import, ast.ImportFrom)) and parts[-1] not in WITH_PRIVATE_NAMES:
            text = ast.unparse(node).replace(" import ", ".").removeprefix("from ").removeprefix("import ")
            assert not private.match(text), f"{parts} uses {text}"


def test_no_test_file_is_imported():
    for path in (ROOT / "tests").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                assert not re.search(r"\btest_", ast.unparse(node)), path


def test_one_file_is_the_door_to_dynamo():
    users = set()
    for parts, node in nodes_of_each_file():
        is_name = isinstance(node, (ast.Attribute, ast.Import, ast.ImportFrom))
        if is_name and re.match(r"(from |import )?torch\.(_dynamo|compile$)", ast.unparse(node)):
            users.add("/".join(parts))
    assert users == {"torch/_capture/dynamo"}


def test_importing_touches_no_gpu_and_no_torch():
    program = """
import sys, cupy_rmsnorm
assert not {"torch", "cupy"} & set(sys.modules) and cupy_rmsnorm._runtime.driver.library.cache_info().misses == 0
import cupy_rmsnorm.torch, torch
assert not torch.cuda.is_initialized() and not {"cupy", "transformers", "cupy_rmsnorm.torch._mlp"} & set(sys.modules)
assert "cupy_rmsnorm.torch._capture.dynamo" not in sys.modules
print("untouched")
"""
    assert "untouched" in run(sys.executable, "-c", program)


def test_the_demo():
    output = run(sys.executable, "-m", "cupy_rmsnorm")
    assert ("NVRTC" if has_gpu() else "running on NumPy") in output
    assert "within one bfloat16 ulp" in output and output.count("GB/s") == 3


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_example_runs_and_every_link_resolves(page, fp8_device):
    text, scope = page.read_text("utf-8"), {}
    if re.search(r"patch\(\w+, (fuse|cuda_graphs)=", text) and torch.__version__ < "2.7":
        pytest.skip("fusing needs torch 2.7")
    for example in re.findall(r"(?s)```python\n(.*?)```", text):
        if "liger_kernel" in example and (fp8_device == "cpu" or not importlib.util.find_spec("liger_kernel")):
            continue  # its kernels need a GPU
        if "graphed(" in example and fp8_device == "cpu":
            continue  # it captures a CUDA graph
        if "import timm" in example:
            timm()
        if fp8_device == "cpu":
            example = example.replace("import cupy as cp", "import numpy as cp").replace('"cuda"', '"cpu"')
        exec(compile(example, page.name, "exec"), scope)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors_of(target)), f"{path}#{anchor}"


def anchors_of(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text("utf-8"))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_docs_show_the_committed_results():
    from bench import report

    assert all(report.with_tables(page.read_text("utf-8")) == page.read_text("utf-8") for page in PAGES)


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
    kernels = Path(
        run(python, "-c", "from cupy_rmsnorm._plan.source import KERNELS; print(KERNELS)", cwd=tmp_path).strip()
    )
    assert kernels.is_relative_to(tmp_path) and (kernels.parent / "py.typed").exists()
    assert {path.name for path in kernels.rglob("*")} == {path.name for path in (ROOT / "kernels_cu").rglob("*")}


def test_the_index_page_needs_no_file_beside_it():
    assert not re.search(r"\]\(", (ROOT / "docs/package.md").read_text("utf-8"))


@pytest.mark.download
@pytest.mark.parametrize(
    ("extras", "python", "wanted", "unwanted"),
    [
        ("cuda13,torch", "3.12", "torch==", "-cu12"),
        ("torch,cuda13", "3.12", "torch==", "-cu12"),
        ("cuda12,torch", "3.12", "torch==", "-cu13"),
        ("jax,cuda13", "3.12", "jax==", "-cu12"),
        ("jax", "3.10", "numpy==", "jax=="),
    ],
)
def test_the_extras_resolve_to_one_cuda(extras, python, wanted, unwanted):
    command = [sys.executable, "-m", "uv", "pip", "compile", "-", "--no-header", "--python-version", python]
    found = subprocess.run(command, input=f"{ROOT}[{extras}]", capture_output=True, text=True, check=True).stdout
    assert wanted in found and unwanted not in found
