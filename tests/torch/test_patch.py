"""patch and unpatch, on small modules of our own and on transformers."""

import ast
import copy
import itertools
import pickle
import re
import typing
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close as close

import cupy_rmsnorm.torch as ours

from ..backends import installed

BF16, F32 = torch.bfloat16, torch.float32


def xhat(x, eps=1e-6):
    return x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps)


class Scaler(torch.nn.Module):
    """An RMSNorm that is not named like one."""

    def __init__(self):
        super().__init__()
        self.gamma, self.tiny = torch.nn.Parameter(torch.randn(64)), 1e-6

    def forward(self, states):
        return self.gamma * xhat(states, self.tiny).to(states.dtype)


IMPOSTORS = {
    "centred": lambda self, x: self.gamma * xhat(x - x.mean(-1, keepdim=True)).to(x.dtype),
    "eps outside the root": lambda self, x: (
        self.gamma * (x / (x.float().square().mean(-1, keepdim=True).sqrt() + 1e-6)).to(x.dtype)
    ),
    "another eps": lambda self, x: self.gamma * xhat(x, 2e-6).to(x.dtype),
    "clamped": lambda self, x: self.gamma * xhat(x.clamp(-100, 100)).to(x.dtype),
    "dropout": lambda self, x: F.dropout(Scaler.forward(self, x), 0.1, self.training),
    "detached rstd": lambda self, x: self.gamma * (x * (xhat(x) / x).detach()).to(x.dtype),
    "narrow sums": lambda self, x: self.gamma * (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)),
    "fused add": lambda self, x, residual=None: Scaler.forward(self, x if residual is None else x + residual),
    "channels first": lambda self, x: self.gamma[:, None] * xhat(x.mT).mT.to(x.dtype),
}


@pytest.mark.parametrize("name", IMPOSTORS)
def test_an_impostor_is_left_alone(name):
    module = type("RMSNorm", (Scaler,), {"forward": IMPOSTORS[name]})()
    original, state = type(module), torch.random.get_rng_state()
    report = ours.patch(module)
    assert type(module) is original and not report.patched and report.left[0].note in str(report)
    assert torch.equal(state, torch.random.get_rng_state())


def test_a_module_keeps_everything_but_its_forward(kernel_device):
    model, bystander = (
        torch.nn.Sequential(Scaler(), torch.nn.RMSNorm(64, 1e-5), torch.nn.GELU()).to(kernel_device),
        Scaler(),
    )
    original, calls, x = copy.deepcopy(model), [], torch.randn(5, 64, device=kernel_device)
    parameters, hook = list(model.parameters()), model[0].register_forward_hook(lambda *_: calls.append(1))
    with torch.inference_mode(), torch.autocast(kernel_device):
        assert ours.patch(model) == ours.patch(model)
    assert [entry.name for entry in ours.patch(model).patched] == ["0", "1"]
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    close(model.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert isinstance(model[0], Scaler) and repr(model) == repr(original) and type(bystander) is Scaler
    assert model[0](states=x).grad_fn.name() == "CupyNormBackward" and calls == [1]
    hook.remove()
    for _ in range(3):  # so that the module remembers the call
        close(model(x), original(x))
    with torch.no_grad():
        assert not model(x).requires_grad
    model[0].tiny = original[0].tiny = 0.5
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)), compiled):
        close(each(x), original(x))
    assert pickle.loads(pickle.dumps(model))[0](x).grad_fn.name() == "CupyNormBackward"
    ours.unpatch(model)
    assert [type(module) for module in model] == [type(module) for module in original]
    assert vars(model[0]).keys() == vars(original[0]).keys()


def test_a_forward_that_was_wrapped():
    hooked, replaced, x = Scaler(), Scaler(), torch.randn(5, 64)
    hooked._old_forward, hooked.forward = hooked.forward, lambda x: hooked._old_forward(x)  # as accelerate does
    replaced.forward = torch.relu
    with installed("emulator"):
        assert [entry.name for entry in ours.patch(torch.nn.ModuleList([hooked, replaced])).patched] == ["0"]
        assert hooked(x).grad_fn.name() == "CupyNormBackward"
        ours.unpatch(hooked)
        assert hooked(x).grad_fn.name() == "MulBackward0"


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


def test_every_norm_of_transformers_is_patched_rightly_or_left():
    patched, left = set(), set()
    for module in norm_classes():
        for parameter in module.parameters():
            torch.nn.init.normal_(parameter)
        original, report = copy.copy(module), ours.patch(module)
        (patched if report.patched else left).add(type(module).__name__)
        count = type(original).forward.__code__.co_argcount - 1
        for dtypes in [(F32, F32), (BF16, F32), (BF16, BF16)] * len(report.patched):
            module.to(dtypes[1])
            tensors = [(0.01 * torch.randn(3, 7, 128) + 0.003).to(dtypes[0]), torch.randn(3, 7, 128).to(dtypes[0])][
                :count
            ]
            found, wanted = module(*tensors), original(*tensors)
            assert found.dtype == wanted.dtype, report
            assert torch.isclose(found, wanted, rtol=1e-5, atol=1e-6).float().mean() > 0.995, report
    print(f"{len(patched)} classes were patched; left: {sorted(left)}")
    assert len(patched) >= 185 and not [name for name in left if not re.search(KNOWN_TO_DIFFER, name)]


def small_model(family):
    transformers = pytest.importorskip("transformers")
    if family == "T5":
        config = transformers.T5Config(
            vocab_size=96, d_model=64, d_kv=16, d_ff=96, num_layers=2, num_heads=4, dropout_rate=0
        )
        config.decoder_start_token_id = 0
        return transformers.T5ForConditionalGeneration(config)
    sizes = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 16}
    sizes |= {
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    config = getattr(transformers, "Gemma3TextConfig" if family == "Gemma3" else f"{family}Config")(**sizes)
    return getattr(transformers, f"{family}ForCausalLM")(config)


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
