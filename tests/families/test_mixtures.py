import json
import sys

import commands
import pytest
import tiny
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import tapered
from tapered.checkpoint.source import Source
from tapered.conversion.cutting.routing import expert_tokens

pytestmark = pytest.mark.filterwarnings(
    "ignore:The exit at depth", "ignore:.*calibration tokens are few", "error:None of the inputs have requires_grad"
)
FEW = {"samples": 16, "seq_len": 32, "dtype": "float32"}


def save(family, folder):
    (stock := tiny.mixture(family)).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return stock


def stacks(model):
    return [module for name, module in model.named_modules() if name.endswith(".experts")]


@pytest.mark.slow
@pytest.mark.parametrize("family", tiny.MIXTURES)
def test_dead_neurons_go_from_each_expert_and_all_else_stays(family, ids, text_file, tmp_path):
    stock = tiny.mixture(family)
    with torch.no_grad():
        for experts in stacks(stock):
            for weights in experts.gate_up_proj.view(4, 2, 32, -1):
                order = torch.randperm(32)  # other ones in each expert
                weights[:, order[:16]] = 0
    stock.save_pretrained(tmp_path / "in")
    tiny.tokenizer().save_pretrained(tmp_path / "in")
    tapered.convert_checkpoint(tmp_path / "in", tmp_path / "out", schedule="uniform", budget=0.5, data=text_file, **FEW)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert model.config.widths == ([64] if family == "deepseek_v3" else [16]) + [16] * 5
    assert_close(model(ids).logits, stock(ids).logits, atol=1e-4, rtol=1e-4)
    for name, weight in stock.state_dict().items():
        assert ".experts." in name or torch.equal(model.state_dict()[name], weight)

    commands.succeed("export", tmp_path / "out", tmp_path / "stock")
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "stock")
    assert type(exported) is type(stock)
    assert_close(exported(ids).logits, model(ids).logits, atol=1e-4, rtol=1e-4)


def test_the_auxiliary_loss_counts_the_layers_that_ran(ids):
    stock = tiny.mixture("mixtral")
    model = tapered.convert(stock, widths=[48, 40, 32, 32, 32, 32], dwa="2x1")
    options = {"labels": ids, "output_router_logits": True}
    assert_close(model(ids, **options).loss, stock(ids, **options).loss)
    del stock.model.layers[4:]
    early = model(ids, exit_depth=4, **options)
    assert len(early.router_logits) == 4
    assert_close(early.aux_loss, stock(ids, **options).aux_loss)


def test_an_expert_that_saw_few_tokens_borrows_others_at_a_low_weight():
    chosen, gates = torch.tensor([[0, 1]] * 99 + [[2, 0]]), torch.tensor([[0.75, 0.25]] * 100)
    rows, weights = expert_tokens(chosen, gates, 2, 8)
    assert (
        rows[0] == 99
        and len(set(rows.tolist())) == 16
        and weights[:, 0].tolist() == pytest.approx([0.75] + [0.15] * 15)
    )
    assert len(expert_tokens(chosen, gates, 3, 8)[0]) == 16 and len(expert_tokens(chosen, gates, 1, 8)[0]) == 99


@pytest.mark.slow
@pytest.mark.parametrize(
    "data", ["--data TEXT --samples 8 --seq-len 32", "--data ROWS --answers-only --max-tokens 2000"]
)
def test_a_size_is_reached_with_healing(data, text_file, rows_file, tmp_path):
    stock = save("deepseek_v3", tmp_path / "in")
    options = [{"TEXT": text_file, "ROWS": rows_file}.get(word, word) for word in data.split()]
    options += ["--size", 0.8, "--multiple-of", 4, "--heal-tokens", 2000, "--dwa", "2x2"]
    commands.succeed("convert", tmp_path / "in", tmp_path / "out", *options)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert 0.78 < model.num_parameters() / stock.num_parameters() <= 0.8 and model.config.widths[0] == 64
    losses = json.loads((tmp_path / "out" / "tapered_history.json").read_text())["steps"][0]["figures"]["losses"]
    assert losses["healed"] < losses["source" if "--answers-only" in data else "converted"]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's list of mapped files")
def test_experts_stay_on_disk_until_their_layer_is_cut(tmp_path):
    stock = save("mixtral", tmp_path)
    source = Source(tmp_path, whole=True)
    assert_close(source.model.state_dict(), stock.state_dict(), atol=0, rtol=0)
    with open("/proc/self/maps") as maps:
        files = [[int(end, 16) for end in line.split()[0].split("-")] for line in maps if ".safetensors" in line]
    assert all(any(start <= p.data_ptr() < end for start, end in files) for p in source.model.parameters())


def test_the_config_gives_vllm_the_scale_of_the_logits():
    assert tapered.taper(tiny.mixture("granitemoe").config, "keep").logit_scale == 0.5


@pytest.mark.slow
def test_a_router_that_is_kept_in_float32_trains_and_saves(text_file, tmp_path):
    tiny.mixture("deepseek_v3").bfloat16().save_pretrained(tmp_path / "in")
    tiny.tokenizer().save_pretrained(tmp_path / "in")
    data = ["--data", text_file, "--max-tokens", 500, "--seq-len", 16]
    commands.succeed("convert", tmp_path / "in", tmp_path / "cut", *data, "--schedule", "uniform", "--budget", 0.5)
    commands.succeed("train", tmp_path / "cut", tmp_path / "out", *data, "--max_steps", 1)
    models = (AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("in", "out"))
    before, after = ({name: weight.dtype for name, weight in model.state_dict().items()} for model in models)
    assert before == after and set(after.values()) == {torch.bfloat16, torch.float32}


@pytest.mark.slow
def test_the_stacked_experts_of_a_killed_run_are_removed_by_the_next(tmp_path):
    save("mixtral", tmp_path / "in")
    arguments = ["convert", tmp_path / "in", tmp_path / "out", "--schedule", "keep"]
    killed = """
import os, sys, tapered.cli, tapered.checkpoint.saving as saving
saving.Writer.write = lambda *_: os._exit(0)
tapered.cli.main()"""
    commands.process([sys.executable, "-c", killed, *arguments])
    assert list(tmp_path.glob(".*/experts-*/*.safetensors"))
    commands.succeed(*arguments)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "out"]
