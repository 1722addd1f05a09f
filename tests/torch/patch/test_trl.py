"""TRL's trainers with their defaults, which include gradient checkpointing, on real weights."""

import pytest
import torch

import cupy_rmsnorm.torch as ours

pytestmark = [pytest.mark.download, pytest.mark.filterwarnings("ignore")]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "The quick brown fox jumps over the lazy dog.",
    "Paris is the capital of France.",
    "Two and two make four.",
] * 2
SHORT_RUN = {"max_steps": 3, "per_device_train_batch_size": 2, "logging_steps": 1, "save_strategy": "no", "bf16": False}


def trained(trainer_of, device, fuses):
    """The log of each step, and the report."""
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    report = ours.patch(model, fuse="always") if fuses else None
    trainer = trainer_of(model, SHORT_RUN | {"use_cpu": device == "cpu", "report_to": []})
    assert trainer.args.gradient_checkpointing
    trainer.train()
    return [each for each in trainer.state.log_history if "loss" in each], report


def assert_trains_as_stock(trainer_of, device):
    (found, report), (wanted, _) = (trained(trainer_of, device, fuses) for fuses in (True, False))
    assert len(found) == 3 and all(each["grad_norm"] > 0 for each in wanted)
    for name in ("loss", "grad_norm"):
        assert [each[name] for each in found] == pytest.approx([each[name] for each in wanted], rel=2e-3, abs=1e-5)
    assert report.share_fused == 1 and "by parts" not in str(report), str(report)


def test_sft(kernel_device, tmp_path):
    import datasets
    import trl

    def trainer_of(model, settings):
        data = datasets.Dataset.from_dict({"text": TEXTS})
        return trl.SFTTrainer(model, trl.SFTConfig(str(tmp_path), **settings), train_dataset=data)

    assert_trains_as_stock(trainer_of, kernel_device)


def test_grpo(kernel_device, tmp_path):
    import datasets
    import trl

    def reward(completions, **_):
        return [float(number % 2) for number in range(len(completions))]

    def trainer_of(model, settings):
        config = trl.GRPOConfig(str(tmp_path), **settings, num_generations=2, max_completion_length=3)
        return trl.GRPOTrainer(model, reward, config, train_dataset=datasets.Dataset.from_dict({"prompt": TEXTS}))

    assert_trains_as_stock(trainer_of, kernel_device)
