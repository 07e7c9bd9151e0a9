"""`--cut hidden`: half of the residual stream."""

import sys

import commands
import pytest
import tiny
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import tapered
from tapered.conversion.cutting.narrowing import halve
from tapered.conversion.healing.learning import HealingTrainer
from tapered.conversion.loop import plan_rounds
from tapered.conversion.states import run_with_states

pytestmark = pytest.mark.filterwarnings("ignore:.*calibration tokens are few")
WIDE = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}


@pytest.mark.parametrize(
    ("family", "fields", "shape"),
    [
        ("llama", {"tie_word_embeddings": True}, {}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 1e-2}, {"dwa": "1x1"}),
        ("mistral", {}, {"kv_heads": [2, 0, 1, 2, 0, 1]}),
    ],
)
@torch.no_grad()
def test_a_model_that_uses_half_of_its_stream_loses_nothing(family, fields, shape, ids):
    model = tapered.convert(tiny.stock_model(family, **WIDE | fields), "keep", samples=2, seq_len=8, **shape).eval()
    used = torch.linalg.qr(torch.randn(64, 32)).Q
    onto_used = used @ used.T
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.uniform_(0.3, 2)
        elif "embed" in name:
            weight.copy_(weight @ onto_used)
        elif "o_proj" in name or "down_proj" in name:
            weight.copy_(onto_used @ (0.05 * torch.randn_like(weight)))
        elif "bias" in name or "dwa" in name:
            weight.normal_(std=0.1)

    rows = torch.randint(tiny.VOCAB, (8, 32))
    narrow, projection = halve(model, [{"input_ids": rows, "labels": rows}], torch.device("cpu"))
    assert narrow.config.hidden_size == 32
    assert_close(narrow(ids).logits, model(ids).logits, atol=1e-4, rtol=1e-4)
    before, after = (torch.stack(run_with_states(each, ids, [2, 6]), 2).flatten(0, 1) for each in (model, narrow))
    assert_close(after, projection(before), atol=1e-4, rtol=1e-4)


def test_all_halves_the_stream_only_in_a_deep_cut(tmp_path):
    tiny.stock_model(layers=12, intermediate_size=512, **WIDE).save_pretrained(tmp_path)
    for size, hidden in [(0.1, 64), (0.05, 32)]:
        plan = tapered.plan(tmp_path, size=size, cut="all")
        assert plan.hidden_after == hidden and 0.9 * size < plan.parameters_after / plan.parameters_before <= size
    assert "Hidden:     64 -> 32" in str(plan)


def test_narrowing_has_the_last_round_to_itself():
    *cutting, last = plan_rounds(1000, 0.15, narrows=True)
    assert [each.progress for each in cutting] == [each.progress for each in plan_rounds(1000, 0.15)]
    assert last.is_last and last.progress == 1 and len(last.steps) >= 500
    assert [step for each in [*cutting, last] for step in each.steps] == list(range(1000))


@pytest.mark.parametrize(("family", "fields"), [("qwen2", WIDE), ("llama", {})])
def test_a_stream_that_cannot_be_halved_is_refused(family, fields, tmp_path):
    tiny.stock_model(family, **fields).save_pretrained(tmp_path / "in")
    assert "cannot lose hidden" in commands.refuse(tmp_path, "plan", tmp_path / "in", "--size", 0.6, "--cut", "hidden")


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"answers_only": True, "heal_tokens": 20000}, {"heal_tokens": 500}, {}])
def test_a_halved_model_is_saved_at_its_size_and_exports_as_a_stock_one(options, rows_file, ids, tmp_path):
    stock = tiny.stock_model(tie_word_embeddings=True, **WIDE).to(torch.bfloat16)
    stock.save_pretrained(tmp_path / "in")
    tiny.tokenizer().save_pretrained(tmp_path / "in")
    options |= {"size": 0.4, "cut": "mlp,attention,hidden", "multiple_of": 8, "samples": 16, "seq_len": 32}
    tapered.convert_checkpoint(tmp_path / "in", tmp_path / "out", data=rows_file, **options)
    small = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert (small.config.hidden_size, small.dtype) == (32, torch.bfloat16)
    assert 0.37 < small.num_parameters() / stock.num_parameters() <= 0.4

    tapered.export(tmp_path / "out", tmp_path / "stock", format="transformers")
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "stock", dtype=torch.float32)
    assert_close(exported(ids).logits, small.float()(ids).logits, atol=1e-3, rtol=1e-3)


@pytest.fixture(scope="module")
def halving(rows_file, tmp_path_factory):
    """A command that lacks only its output, and the weights that it gives when nothing disturbs it."""
    folder = tmp_path_factory.mktemp("halving")
    tiny.stock_model(layers=3, **WIDE).save_pretrained(folder / "in")
    tiny.tokenizer().save_pretrained(folder / "in")
    command = ["convert", "--size", 0.4, "--cut", "mlp,hidden", "--multiple-of", 8, "--samples", 16, "--device", "cpu"]
    command += ["--data", rows_file, "--answers-only", "--heal-tokens", 12000, folder / "in"]
    commands.succeed(*command, folder / "out")
    return command, load_file(folder / "out/model.safetensors")


@pytest.mark.slow
def test_a_kill_after_narrowing_resumes_to_the_same_weights(halving, tmp_path, monkeypatch):
    command, expected = halving
    training_step = HealingTrainer.training_step
    hidden_sizes = []

    def interruptible(trainer, *args):
        hidden_sizes.append(trainer.model.config.hidden_size)
        if hidden_sizes.count(32) == 4:
            raise KeyboardInterrupt
        return training_step(trainer, *args)

    monkeypatch.setattr(HealingTrainer, "training_step", interruptible)
    assert [commands.attempt(*command, tmp_path / "out").status for _ in range(2)] == [130, 0]
    assert_close(load_file(tmp_path / "out/model.safetensors"), expected, atol=0, rtol=0)


@pytest.mark.slow
def test_two_processes_narrow_as_one_does(halving, tmp_path):
    command = [*halving[0], "--dtype", "float32"]  # in bfloat16, a batch that is split in two is rounded otherwise
    commands.succeed(*command, tmp_path / "one")
    expected = load_file(tmp_path / "one/model.safetensors")
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", 2]
    commands.process(
        [*launcher, "--main_process_port", commands.free_port(), "-m", "tapered", *command, tmp_path / "out"]
    )
    assert_close(load_file(tmp_path / "out/model.safetensors"), expected, atol=1e-3, rtol=0)
