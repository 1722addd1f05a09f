"""Every causal language model of transformers that builds small, with fuse="always", called as users call it.

`python -m bench.sections.census Llama Qwen3` shows single families with their reports.
"""

import concurrent.futures
import copy
import importlib
import multiprocessing
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

import cupy_rmsnorm.torch as ours

from ..harness.section import Bar, Rows, Section, Table
from ..models.optional_kernels import without_optional_kernels
from ..models.qwen import with_uneven_norms

CALLS = ("training", "generate")
_MOST_PARAMETERS = 30_000_000
_ADDS = ("the residual add", "the gated residual add", "an add after it")  # in the report's words
# Each size that a config may have, under any of its names.
_SMALL = {
    "vocab_size vocab_size_per_layer_input": 128,
    "hidden_size d_model n_embd embed_dim embedding_size input_embedding_size output_embedding_size": 64,
    "intermediate_size ffn_dim d_ff n_inner ffn_hidden_size decoder_ffn_dim encoder_ffn_dim intermediate_size_mlp": 128,
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size": 32,
    "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers": 4,
    "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads": 4,
    "num_key_value_heads linear_num_key_heads linear_num_value_heads": 4,
    "num_experts num_local_experts n_routed_experts moe_num_experts": 4,
    "num_experts_per_tok moe_topk moe_k": 2,
    "n_group topk_group first_k_dense_replace bos_token_id": 1,
    "head_dim v_head_dim kv_lora_rank q_lora_rank linear_key_head_dim linear_value_head_dim global_head_dim": 16,
    "hidden_size_per_layer_input mamba_d_head mamba_head_dim mamba_d_state state_size mamba_chunk_size chunk_size": 16,
    "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads mamba_num_heads": 8,
    "pad_token_id num_kv_shared_layers": 0,
    "eos_token_id": 2,
}


def families() -> dict[str, str]:
    """The class of each, by its model type."""
    return dict(importlib.import_module("transformers.models.auto.modeling_auto").MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


@without_optional_kernels()
def small_model(family: str, more_sizes: Mapping[str, int] | None = None) -> Any:
    transformers = importlib.import_module("transformers")
    default = transformers.AutoConfig.for_model(family)
    known = {*default.to_dict(), *default.attribute_map}
    wanted = {**_SMALL, **(more_sizes or {})}
    sizes: dict[str, float] = {name: size for names, size in wanted.items() for name in names.split() if name in known}
    if "qk_rope_head_dim" in sizes:
        sizes.pop("head_dim", None)
    # In another dtype, dropout may draw another mask.
    sizes |= {name: 0.0 for name in known if "drop" in name and isinstance(getattr(default, name, None), float)}
    config = type(default)(**sizes, **({"is_decoder": True} if "is_decoder" in known else {}))
    with torch.device("meta"):
        count = sum(each.numel() for each in transformers.AutoModelForCausalLM.from_config(config).parameters())
    if count > _MOST_PARAMETERS:
        raise ValueError(f"it has {count} parameters")
    torch.manual_seed(0)
    return with_uneven_norms(transformers.AutoModelForCausalLM.from_config(config))


def _training(model: Any, tokens: torch.Tensor) -> list[torch.Tensor]:
    torch.manual_seed(0)
    output = model.train()(tokens, labels=tokens)
    parameters = [each for each in model.parameters() if each.requires_grad]
    gradients = torch.autograd.grad(output.loss, parameters, allow_unused=True, materialize_grads=True)
    return [output.logits, torch.cat([each.flatten() for each in gradients])]


def _generate(model: Any, tokens: torch.Tensor) -> list[torch.Tensor]:
    """The tokens are forced, so that a tie between two logits cannot send the models different ways."""
    settings = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    output = model.eval().generate(tokens, **settings, prefix_allowed_tokens_fn=lambda _, so_far: [5 + len(so_far)])
    return [torch.stack(output.logits)]


def _errors(found: list[torch.Tensor], exact: list[torch.Tensor]) -> list[float]:
    return [(a.float() - b).norm().item() for a, b in zip(found, exact, strict=True)]


def gpu_kernels(call: Callable[[], object]) -> int:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    return sum(each.device_type.name == "CUDA" for each in profile.events() or ())


def keep_quiet() -> None:
    warnings.simplefilter("ignore")
    importlib.import_module("transformers").logging.set_verbosity_error()


def examine(family: str, device: str = "cuda", kernels: Callable[[Any], int] = gpu_kernels) -> dict[str, Any]:
    """In bfloat16. A result is right if it is about as near to float32's as stock's is."""
    keep_quiet()
    tokens, calls = torch.arange(24, device=device).view(2, 12) * 7 % 120 + 3, (_training, _generate)
    try:
        stock = small_model(family).to(device, torch.bfloat16)
        _training(stock, tokens)  # a model may rebuild itself in its first call
        exact = [call(copy.deepcopy(stock).float(), tokens) for call in calls]
        allowed = [_errors(call(stock, tokens), right) for call, right in zip(calls, exact, strict=True)]
    except Exception as error:  # its own code refuses these sizes, in any way it likes
        return {"skipped": f"{type(error).__name__}: {error}"[:100]}
    plain, fused = copy.deepcopy(stock), copy.deepcopy(stock)
    ours.patch(plain)
    report, row = ours.patch(fused, fuse="always"), {}
    for name, call, right, stocks_errors in zip(CALLS, calls, exact, allowed, strict=True):
        try:
            call(plain, tokens)
            errors = _errors(call(fused, tokens), right)
            counts = [kernels(lambda: call(model, tokens)) for model in (plain, fused)]  # noqa: B023
        except Exception as error:
            return {"error": f"{name}: {type(error).__name__}: {error}"[:300], "report": str(report)}
        is_right = all(error <= 2 * stocks for error, stocks in zip(errors, stocks_errors, strict=True))
        row[name] = {"is_right": is_right, "patch": counts[0], "fused": counts[1]}
    has_experts = any("expert" in name for name, _ in stock.named_parameters())
    return row | {"report": str(report), "has_experts": has_experts, "notes": [each.note for each in report.fused]}


def of_every_family(examine: Callable[[str], dict[str, Any]]) -> dict[str, dict[str, Any]]:
    os.environ["OMP_NUM_THREADS"] = "1"
    workers, context = max(1, min(15, (os.cpu_count() or 1) - 1)), multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(workers, context) as pool:
        return dict(zip(families(), pool.map(examine, families()), strict=True))


def _measure() -> dict[str, Any]:
    return summary(of_every_family(examine))


def _mentions(notes: list[str], *words: str) -> bool:
    return any(word in note for note in notes for word in words)


def summary(found: dict[str, dict[str, Any]]) -> dict[str, Any]:
    built = {family: row for family, row in found.items() if "skipped" not in row}
    wrong = [family for family, row in built.items() if "error" in row or not all(row[c]["is_right"] for c in CALLS)]
    right = {family: row for family, row in built.items() if family not in wrong}
    row: dict[str, Any] = {"families": len(built), "wrong": wrong}
    for call in CALLS:
        row[call] = {
            "same": [family for family, each in right.items() if each[call]["fused"] == each[call]["patch"]],
            "more": [family for family, each in right.items() if each[call]["fused"] > each[call]["patch"]],
            "fewer": sum(each[call]["fused"] < each[call]["patch"] for each in right.values()),
        }
    with_experts = {family: each["notes"] for family, each in right.items() if each["has_experts"]}
    row["with experts"] = len(with_experts)
    row["add not fused"] = [family for family, notes in with_experts.items() if not _mentions(notes, *_ADDS)]
    row["DeepSeek-V3 rotates"] = _mentions(right.get("deepseek_v3", {}).get("notes", []), "rotation")
    return row


def _bars(rows: Rows) -> Iterator[Bar]:
    for row in rows:
        yield Bar("census, families that are wrong", len(row["wrong"]), 0)
        yield Bar("census, families with experts whose residual add is not fused", len(row["add not fused"]), 0)
        yield Bar("census, DeepSeek-V3's rotation is fused", row["DeepSeek-V3 rotates"], 1, at_least=True)
        for call in CALLS:
            yield Bar(f"census, {call}, share with fewer kernels", row[call]["fewer"] / row["families"], 0.8, True)
            yield Bar(f"census, {call}, families with more kernels", len(row[call]["more"]), 0)


def _table(rows: Rows) -> Table:
    yield ["call", "families", "fewer kernels than with `patch`", "as many", "more", "wrong"]
    for row in rows:
        for call in CALLS:
            counts = (
                row["families"],
                row[call]["fewer"],
                *map(len, (row[call]["same"], row[call]["more"], row["wrong"])),
            )
            yield [call, *map(str, counts)]
        missed = row["add not fused"]
        fused = f"{row['with experts'] - len(missed)} fuse a residual add; not {', '.join(missed)}"
        yield ["with experts", str(row["with experts"]), fused, "", "", ""]


SECTION = Section({"transformers": _measure}, _table, _bars)

if __name__ == "__main__":
    for each in sys.argv[1:]:
        result = examine(each)
        print(each, result.pop("report", ""), result, sep="\n")
