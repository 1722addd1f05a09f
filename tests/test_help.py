"""`help()` is enough to call each public function and class."""

import doctest
import enum
import inspect
import pydoc
import re

import pytest

import cupy_rmsnorm
import cupy_rmsnorm.jax
import cupy_rmsnorm.torch


def public_callables(module):
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from public_callables(value)
        elif callable(value) and not isinstance(value, enum.EnumMeta):
            yield f"{module.__name__}.{name}", value


PUBLIC = {
    name: value
    for module in (cupy_rmsnorm, cupy_rmsnorm.torch, cupy_rmsnorm.jax)
    for name, value in public_callables(module)
}
WITH_EXAMPLES = [name for name, value in PUBLIC.items() if ">>>" in value.__doc__]


def test_each_parameter_is_described_and_no_other():
    assert len(PUBLIC) > 100
    for name, value in PUBLIC.items():
        section = value.__doc__.partition("\nArgs:\n")[2].partition("\n\n")[0]
        described = re.findall(r"(?m)^    (\w+): \S", section)
        assert described == list(inspect.signature(value).parameters), name


def test_each_norm_gives_its_formula():
    norms = [name for name in PUBLIC if "norm" in name.rpartition(".")[2].lower() and not name.endswith(".Norm")]
    assert len(norms) > 80
    for name in norms:
        assert re.search(r"(?m)^    (y|Y|n|output) = ", PUBLIC[name].__doc__), name


def test_each_function_says_what_it_returns_by_a_public_type():
    for name, value in PUBLIC.items():
        if inspect.isclass(value):
            continue
        result = inspect.signature(value).return_annotation
        assert result is not inspect.Signature.empty and (result is None or "\nReturns:\n" in inspect.getdoc(value)), (
            name
        )
        assert not re.search(r"cupy_rmsnorm[\w.]*\._|Iterator", inspect.formatannotation(result)), name
        assert "ArrayRequest" not in pydoc.render_doc(value), name


def test_the_main_ones_have_an_example():
    main = (
        "rms_norm layer_norm add_rms_norm rms_norm_backward rms_norm_fp8 vjp torch.rms_norm torch.RMSNorm torch.patch"
    )
    assert {f"cupy_rmsnorm.{name}" for name in main.split()} <= set(WITH_EXAMPLES)


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_the_example_gives_what_it_shows(name, kernel_device):
    text = PUBLIC[name].__doc__
    if kernel_device == "cpu":
        text = text.replace("import cupy as cp", "import numpy as cp").replace('"cuda"', '"cpu"')
    example = doctest.DocTestParser().get_doctest(text, {}, name, filename=None, lineno=0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed
