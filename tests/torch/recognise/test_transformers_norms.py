"""patch on transformers: each of its norms, and small models."""

import ast
import copy
import itertools
import re
import typing
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close as close

import cupy_rmsnorm.torch as ours

from ...support.models import small_model

BF16, F32 = torch.bfloat16, torch.float32


def norm_classes():
    """Built from the source, since importing every model takes minutes."""
    transformers = pytest.importorskip("transformers")
    scope = {"torch": torch, "nn": torch.nn, "F": F, "ACT2FN": transformers.activations.ACT2FN, **vars(typing)}
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        for indent, text in re.findall(
            r"(?m)^( *)(class \w*(?:Norm|NormGated)\(.*\n(?:\1 .*\n|\n)+)", path.read_text("utf-8")
        ):
            node = ast.parse(f"if 1:\n{indent}{text}" if indent else text).body[0]
            node = node.body[0] if indent else node
            if "rms" in node.name.lower() or ("rsqrt" in text and ".mean(" in text and "Batch" not in node.name):
                try:
                    exec(ast.unparse(node), scope | (found := {}), found)
                    yield from _instances(found[node.name])
                except (NameError, AttributeError, TypeError):  # it is built from a model's configuration
                    continue


def _instances(cls):
    names = cls.__init__.__code__.co_varnames[1 : cls.__init__.__code__.co_argcount]
    choices = {"group_size": [32], "n_groups": [1, 4], "norm_before_gate": [False, True], "use_bias": [False, True]}
    choices |= {name: [128] for name in ("hidden_size", "dim", "num_features")} | {"eps": [3e-6]}
    names = [name for name in names if name in choices]
    for values in itertools.product(*(choices[name] for name in names)):
        yield cls(**dict(zip(names, values, strict=True)))


# These round rstd to the input's dtype, return something else, or are not RMSNorms.
KNOWN_TO_DIFFER = "Cohere|Unweighted|ImageGPT|TTS|L2Norm|InputScaled|Adaptive|MultiHead|Cumulative"


@pytest.mark.thorough
def test_every_norm_of_transformers_is_patched_rightly_or_left(kernel_device):
    patched, left, by_recipe = set(), set(), {}
    for module in norm_classes():
        original, report = copy.copy(module), ours.patch(module)
        (patched if report.patched else left).add(type(module).__name__)
        if report.patched:
            by_recipe[module._cupy_rmsnorm_state.recognition.arithmetic] = module, original
    assert not [name for name in left if not re.search(KNOWN_TO_DIFFER, name)]
    claim = r"Of the (\d+) norm classes in transformers (\S+) that can be built alone, (\d+) are patched"
    everything, version, taken = re.search(
        claim, (Path(__file__).parents[3] / "docs/patching.md").read_text("utf-8")
    ).groups()
    if pytest.importorskip("transformers").__version__.startswith(f"{version}."):
        assert (len(patched | left), len(patched)) == (int(everything), int(taken))
    assert len(patched) > 0.9 * len(patched | left) > 150

    for module, original in by_recipe.values():
        for parameter in module.parameters():
            torch.nn.init.normal_(parameter)
        count = type(original).forward.__code__.co_argcount - 1
        for x_dtype, dtype in (F32, F32), (BF16, F32), (BF16, BF16):
            module.to(kernel_device, dtype)
            tensors = [0.01 * torch.randn(3, 7, 128) + 0.003, torch.randn(3, 7, 128)][:count]
            tensors = [tensor.to(kernel_device, x_dtype).requires_grad_() for tensor in tensors]
            found, wanted = module(*tensors), original(*tensors)
            assert "CupyNormBackward" in (found.grad_fn.name(), found.grad_fn.next_functions[0][0].name())
            assert found.dtype == wanted.dtype, module
            assert torch.isclose(found, wanted, rtol=1e-5, atol=1e-6).float().mean() > 0.995, module
        if torch.__version__ >= "2.7":
            torch.compiler.reset()
            graphs = []
            compiled = torch.compile(module, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)  # noqa: B023
            assert torch.equal(compiled(*tensors), found) and "cupy_rmsnorm.run" in graphs[0].code


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("family", ["Llama", "Qwen2", "Qwen3", "Mistral", "Phi3", "Gemma3", "T5"])
def test_models_keep_their_logits_and_gradients(kernel_device, family, autocast):
    """Two bf16 runs differ by their roundings, so the patched one must be as near to float64 as the stock one is."""
    stock = small_model(family).to(kernel_device)
    for parameter in (p for p in stock.parameters() if p.ndim == 1):
        parameter.data += 0.2 * torch.randn_like(parameter)
    stock.to(F32 if autocast else BF16)
    patched, exact = copy.deepcopy(stock), copy.deepcopy(stock).double()
    report, tokens = ours.patch(patched), torch.randint(3, 96, (2, 12), device=kernel_device)
    assert len(report.patched) == sum(type(m).__name__.endswith("Norm") for m in stock.modules()) and not report.left

    def run(model):
        with torch.autocast(kernel_device, BF16, enabled=autocast and model is not exact):
            output = model(input_ids=tokens, labels=tokens)
        gradients = torch.autograd.grad(output.loss, list(model.parameters()))
        return output.logits, torch.cat([gradient.flatten() for gradient in gradients])

    for found, usual, wanted in zip(run(patched), run(stock), run(exact), strict=True):
        assert found.dtype == usual.dtype and (found - wanted).norm() < 1.5 * (usual - wanted).norm()


def test_a_model_on_the_meta_device_and_save_pretrained(tmp_path):
    with torch.device("meta"):
        model = small_model("Qwen3")
        assert len(ours.patch(model, memory_efficient=True).patched) == 9
    model.to_empty(device="cpu").load_state_dict((source := small_model("Qwen3")).state_dict())
    model.save_pretrained(tmp_path)
    close(type(model).from_pretrained(tmp_path).state_dict(), source.state_dict(), rtol=0, atol=0)
