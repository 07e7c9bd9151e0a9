"""Shrinking for one task."""

import copy
import json
import sys
from pathlib import Path

import commands
import distributed_worker
import numpy as np
import pytest
import tiny
import torch
from safetensors.torch import load_file
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import tapered
from tapered.conversion.corpora.task import Task
from tapered.conversion.healing import steps
from tapered.conversion.healing.learning import HealingTrainer
from tapered.conversion.loop import Loop
from tapered.conversion.options import Options
from tapered.data import read_task_rows
from tapered.data.examples import pad
from tapered.devices import Compute

SHORT = ["--size", 0.75, "--multiple-of", 8, "--answers-only", "--heal-tokens", 9000, "--samples", 64]


def weights(folder):
    return load_file(folder / "model.safetensors")


@pytest.mark.slow
def test_the_three_commands_give_a_smaller_model_that_answers_as_well(tuned, rows_file, tmp_path):
    options = ["--size", 0.6, "--multiple-of", 8, "--data", rows_file, "--answers-only"]
    printed = commands.succeed("convert", tuned, tmp_path / "small", *options, "--heal-tokens", 20000)
    assert "Exact match:" in printed and "held-out rows" in printed
    small, source = (AutoModelForCausalLM.from_pretrained(name) for name in (tmp_path / "small", tuned))
    assert 0.59 < small.num_parameters() / source.num_parameters() <= 0.6
    assert len(set(small.config.widths)) > 1 and not any(width % 8 for width in small.config.widths)
    assert torch.equal(small.lm_head.weight, source.lm_head.weight)

    test = ["--data", tiny.write_rows(tmp_path / "test.jsonl", tiny.requests(200, seed=1)), "--answers-only", "--json"]
    before, after = (json.loads(commands.succeed("eval", name, *test)) for name in (tuned, tmp_path / "small"))
    assert after["exact_match"] >= 0.97 * before["exact_match"] > 0.8


def test_a_size_that_costs_too_much_is_called_so(tuned, rows_file):
    size = tapered.plan(tuned, multiple_of=2, schedule="uniform").smallest_size
    model = tapered.convert(tuned, size=size, multiple_of=2, data=rows_file, answers_only=True)
    report = model.conversion_report
    assert model.config.num_hidden_layers == 2 and report.plan.layers == [0, 5]
    assert report.exact_match["converted"] < 0.9 * report.exact_match["source"] and "cost too much" in str(report)


def test_the_cut_beats_dropping_the_least_active_neurons(tuned, rows_file):
    report = tapered.convert(tuned, "uniform", budget=0.25, data=rows_file, answers_only=True).conversion_report
    model, tokenizer = AutoModelForCausalLM.from_pretrained(tuned), tiny.tokenizer()
    task = Task(Options(data=rows_file, answers_only=True), tapered.taper(model.config), tokenizer, Compute.pick("cpu"))

    def keep_most_active(_, args):
        return args[0].index_fill(-1, args[0].square().sum((0, 1)).argsort()[:48], 0)

    for layer in model.model.layers:
        layer.mlp.down_proj.register_forward_pre_hook(keep_most_active)
    assert report.losses["converted"] < 0.8 * model(**pad([task.held_out[i] for i in range(len(task.held_out))])).loss


def divergence(model, source, rows):
    """The mean KL of a model's predictions from the source's, over the rows' answers."""
    batch = rows.batch(range(len(rows)))
    ours, theirs = (m(batch["input_ids"][:, :-1]).logits[batch["labels"][:, 1:] >= 0] for m in (model, source))
    return torch.nn.functional.kl_div(ours.log_softmax(-1), theirs.softmax(-1), reduction="batchmean").item()


@pytest.mark.slow
@pytest.mark.parametrize("family", [*sorted(tiny.FAMILIES), "falcon", "phi"])
def test_every_family_shrinks_in_steps(family):
    settings = {"ffn_hidden_size": 64, "num_key_value_heads": None} if family == "falcon" else {}
    model, data = tiny.stock_model(family, **settings), tapered.Data([tiny.requests(16)])
    before = copy.deepcopy(model.state_dict())
    size = 0.92 if family in ("jamba", "rwkv", "qwen3_5_text") else 0.75
    options = {"size": size, "multiple_of": 8, "data": data, "answers_only": True, "heal_tokens": 200}
    result = tapered.convert(model, tokenizer=tiny.tokenizer(), dwa="2x2", **options)
    assert result.num_parameters() <= size * model.num_parameters() and result.base_model.dwa.offsets.any()
    assert_close(model.state_dict(), before, atol=0, rtol=0)

    # It must be far nearer to the source than the source is with its MLPs silenced.
    silenced, spec = copy.deepcopy(model), result.config.family
    for layer in getattr(silenced.base_model, spec.layers):
        layer.get_submodule(f"{spec.mlp.name}.{spec.mlp.output}").weight.data.zero_()
    rows = read_task_rows(data, tiny.tokenizer(), result.config, None)
    assert divergence(result, model, rows) < 0.7 * divergence(silenced, model, rows)


class RowList(list):
    @property
    def lengths(self):
        return np.array([len(row["input_ids"]) for row in self])


@pytest.mark.slow
def test_long_rows_are_taken_in_several_passes(tuned, rows_file, monkeypatch):
    passes, real_loss = [], HealingTrainer.compute_loss

    def loss(self, model, inputs, **kwargs):
        passes.append(inputs["input_ids"].numel())
        return real_loss(self, model, inputs, **kwargs)

    monkeypatch.setattr(HealingTrainer, "compute_loss", loss)
    monkeypatch.setattr(steps, "_PASS_TOKENS", 200)
    tapered.convert(tuned, size=0.9, data=rows_file, answers_only=True, heal_tokens=1000, samples=32)
    assert max(passes) < 220 and sum(passes) >= 1000


def test_one_long_row_splits_only_its_own_step():
    lengths = [20] * 255 + [3000]
    rows = [{"input_ids": torch.ones(length).long(), "labels": torch.ones(length).long()} for length in lengths]
    one_pass = steps.Steps(RowList(rows), tokens=sum(lengths), seed=0)
    passes = [
        steps.collate([one_pass.row(step, position) for position in range(one_pass.size)])["passes"]
        for step in range(one_pass.count)
    ]
    assert sorted(map(len, passes)) == [1] * 7 + [16]
    assert sum(batch["input_ids"].numel() for step in passes for batch in step) == sum(lengths) + 3000 - 20


@pytest.mark.slow
def test_several_passes_learn_what_one_does(text_file, monkeypatch):
    options = {"size": 0.9, "data": text_file, "heal_tokens": 3000, "samples": 16, "seq_len": 32, "dtype": "float32"}
    stock = tiny.stock_model()
    gradients = []

    def record(optimizer, *_):
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        gradients.append(torch.cat([each.grad.flatten() for each in parameters]))

    firsts = []
    for pass_tokens in (4096, 200):
        monkeypatch.setattr(steps, "_PASS_TOKENS", pass_tokens)
        gradients.clear()
        with register_optimizer_step_pre_hook(record):
            tapered.convert(stock, tokenizer=tiny.tokenizer(), **options)
        firsts.append(gradients[0])
    assert firsts[0].any()
    assert_close(*firsts, atol=1e-6, rtol=1e-3)


def test_one_process_of_a_launcher_can_convert_alone(tuned, rows_file, tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    report = tapered.convert_checkpoint(
        tuned, tmp_path / "out", size=0.9, data=rows_file, answers_only=True, samples=32
    )
    assert report.plan.shrinks and "schedule=" not in (tmp_path / "out/README.md").read_text()


def test_no_held_out_prompt_is_learned_from(rows_file):
    config, tokenizer = tapered.taper(tiny.stock_config()), tiny.tokenizer()
    task = Task(Options(data=rows_file, answers_only=True), config, tokenizer, Compute.pick("cpu"))
    held, learned = ({tuple(r[i]["input_ids"].tolist()) for i in range(len(r))} for r in (task.held_out, task.training))
    assert held and not held & learned and len(held | learned) == len({row["prompt"] for row in tiny.requests(800)})


@pytest.mark.slow
def test_a_lens_is_fitted_to_the_answers(tuned, rows_file):
    model = tapered.convert(tuned, "keep", data=rows_file, answers_only=True, exit_lens=True)
    raw = tapered.evaluate(tuned, rows_file, answers_only=True, depth="all").depths[2].loss
    assert model.conversion_report.exit_losses[3] < raw and "lossless" in str(model.conversion_report)


@pytest.mark.slow
@pytest.mark.parametrize("more", [[], ["--cut", "all", "--max-tokens", 2000]], ids=["one pass", "repeated rows"])
def test_a_kill_at_any_step_resumes_to_the_same_weights(more, tuned, rows_file, tmp_path, monkeypatch):
    options = ["--data", rows_file, *SHORT, *more]
    commands.succeed("convert", tuned, tmp_path / "whole", *options)
    events, kills = [], {0, 2, 4, 5, 14}  # in the first cut, early in a stage, in later cuts, and late in the last

    def interruptible(real):
        def call(*args, **kwargs):
            events.append(real.__name__)
            if len(events) - 1 in kills:
                raise KeyboardInterrupt
            return real(*args, **kwargs)

        return call

    monkeypatch.setattr(Loop, "cut", interruptible(Loop.cut))
    monkeypatch.setattr(HealingTrainer, "training_step", interruptible(HealingTrainer.training_step))
    statuses = [commands.attempt("convert", tuned, tmp_path / "out", *options).status for _ in range(6)]
    assert statuses == [130] * 5 + [0] and {events[index] for index in kills} == {"cut", "training_step"}
    assert_close(weights(tmp_path / "out"), weights(tmp_path / "whole"), atol=0, rtol=0)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "whole"]


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "kind"), [("ddp", "answers"), ("fsdp", "answers"), ("fsdp", "text")])
def test_two_processes_heal_as_one_does(strategy, kind, tuned, rows_file, text_file, tmp_path):
    on_text = ["--data", text_file, "--seq-len", 32, "--samples", 16, "--widths", "4,4,4,4,4,4", "--heal-tokens", 8000]
    options = [*(["--data", rows_file, *SHORT] if kind == "answers" else on_text), "--device", "cpu"]
    options += ["--dtype", "float32"]  # in bfloat16, a batch that is split in two is rounded otherwise
    commands.succeed("convert", tuned, tmp_path / "one", *options)
    launcher = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        "--num_processes",
        2,
        "--main_process_port",
        commands.free_port(),
    ]
    if strategy == "ddp":
        launcher += ["--multi_gpu", "-m", "tapered"]
    else:
        launcher += ["--use_fsdp", "--fsdp_version", 2, "--fsdp_reshard_after_forward", "true"]
        launcher += ["--fsdp_auto_wrap_policy", "TRANSFORMER_BASED_WRAP", Path(distributed_worker.__file__), "tapered"]
    command = [*launcher, "convert", tuned, tmp_path / "two", *options]
    if (strategy, kind) == ("fsdp", "answers"):
        with pytest.raises(AssertionError, match="killed"):
            commands.process(command, KILL_AT_STEP="6")
        assert list(tmp_path.glob(".two.partial/**/checkpoint-5"))
    printed = commands.process(command)
    assert printed.count("Parameters:") == 1 and "discarded" not in printed
    assert_close(weights(tmp_path / "two"), weights(tmp_path / "one"), atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--size 0.1 --data ROWS --answers-only", "smallest possible for this model is 0.4"),
        ("--size 50", "at most 1"),
        ("--size 0.5 --budget 0.5", "Give one of the two"),
        ("--size 0.5 --widths 8,8,8,8,8,8", "widths"),
        ("--size 0.8 --schedule keep", "Drop size"),
        ("--size 0.8 --multiple-of 0", "multiple_of"),
        ("--size 0.8 --answers-only", "--data"),
        ("--size 0.8 --answers-only --data TEXT", "plain text"),
        ("--size 0.8 --answers-only --data FEW", "too few rows to hold any out"),
        ("--size 0.8 --answers-only --data ROWS --eval-data ROWS", "held out"),
        ("--size 0.8 --data TEXT --eval-data ROWS", "--answers-only"),
    ],
)
def test_bad_input_is_refused_before_the_work(options, cause, source, rows_file, text_file, tmp_path):
    files = {"ROWS": rows_file, "TEXT": text_file, "FEW": tiny.write_rows(tmp_path / "few.jsonl", tiny.requests(3))}
    options = [files.get(option, option) for option in options.split()]
    assert cause in commands.refuse(tmp_path, "convert", source, tmp_path / "out", *options)


@pytest.mark.parametrize("size", [0.8, 0.5])
def test_a_size_is_met_on_running_text_too(size, source, text_file):
    model = tapered.convert(source, size=size, data=text_file, samples=16, seq_len=32)
    plan = model.conversion_report.plan
    assert size - 0.1 < model.num_parameters() / plan.parameters_before <= size
    assert not any(width % 32 for width in model.config.widths) and (plan.layers is None) == (size == 0.8)
