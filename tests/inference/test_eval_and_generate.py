import json
import math

import commands
import pytest
import tiny
import torch
from commands import scores
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

import tapered
from tapered.inference.cost import depth_costs

pytestmark = pytest.mark.filterwarnings("ignore:The exit at depth")


def test_eval_is_transformers_own_loss_over_all_the_text(source, tmp_path):
    (tmp_path / "text.txt").write_text(tiny.story(9))
    stock = AutoModelForCausalLM.from_pretrained(source)
    windows = tiny.tokenizer()(tiny.story(9), return_tensors="pt").input_ids.split(50, dim=1)
    counts = [window.shape[1] - 1 for window in windows]
    expected = sum(stock(w, labels=w).loss.item() * n for w, n in zip(windows, counts, strict=True)) / sum(counts)
    result = json.loads(commands.succeed("eval", source, "--data", tmp_path / "text.txt", "--seq-len", 50, "--json"))
    assert result["perplexity"] == pytest.approx(math.exp(expected), rel=1e-4) and result["tokens"] == sum(counts)


def test_all_depths_from_one_pass_match_each_alone(text_file, tmp_path):
    model = tiny.tapered_model(exit_lens=True)
    model.config.exit_depth = 4
    model.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    every = scores(tmp_path, text_file, "--depth", "all")
    alone = [scores(tmp_path, text_file, "--depth", depth)["loss"] for depth in range(1, 7)]
    assert [row["loss"] for row in every["depths"]] == pytest.approx(alone) and every["loss"] == pytest.approx(alone[3])
    assert every["aulb"] == pytest.approx(torch.trapezoid(torch.tensor(alone)).item() / 5)
    assert "from 1 to 6" in commands.refuse(tmp_path, "eval", tmp_path, "--data", text_file, "--depth", 7)


def test_costs_match_a_truncated_model_and_torchs_counter():
    costs = depth_costs(tapered.convert(tiny.stock_model(), "uniform"))
    short = tiny.stock_model(layers=2)
    with FlopCounterMode(display=False) as counter:
        short(torch.tensor([[5]]))
    assert costs[1].parameters == short.num_parameters()
    assert costs[1].flops_per_token == counter.get_flop_counts()["Global"][torch.ops.aten.mm]


def test_generate_streams_the_models_own_text(source):
    model, tokenizer = tapered.convert(source, "uniform"), tiny.tokenizer()
    for options, prompt in ((["--raw"], "The cat"), ([], "<user> The cat\n<assistant>")):
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        for depth, how in ((2, ["--depth", 2]), (6, ["--draft-depth", 2])):
            expected = tokenizer.decode(model.generate(ids, exit_depth=depth, max_new_tokens=9)[0, ids.shape[1] :])
            result = commands.attempt("generate", source, "The cat", "--max-new-tokens", 9, *options, *how)
            assert result.out == f"{expected}\n" and "tokens a second" in result.err
