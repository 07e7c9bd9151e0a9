import copy
import sys
import warnings
from pathlib import Path

import commands
import datasets
import distributed_worker
import peft
import pytest
import tiny
import torch
import transformers
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from tapered.training import TelescopicTrainerMixin

QUIET = {"use_cpu": True, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}
pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")


@pytest.mark.parametrize("targets", [None, "all-linear"])
def test_lora_trains_saves_and_merges_with_dwa(family, ids, targets, tmp_path):
    base = tiny.tapered_model(family)
    settings = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=targets, modules_to_save=["dwa"])
    model = peft.get_peft_model(copy.deepcopy(base), settings)
    rows = [{"input_ids": row, "labels": row} for row in ids]
    Trainer(
        model, TrainingArguments(str(tmp_path), max_steps=2, learning_rate=0.01, **QUIET), train_dataset=rows
    ).train()
    model.eval().save_pretrained(tmp_path)

    loaded = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path)
    assert_close(loaded(ids, exit_depth=4).logits, model(ids, exit_depth=4).logits)
    merged = loaded.merge_and_unload()
    assert_close(merged(ids).logits, model(ids).logits, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(merged.base_model.dwa.offsets, base.base_model.dwa.offsets)


def test_trl_keeps_the_telescopic_term_or_says_that_it_does_not(tmp_path):
    trl = pytest.importorskip("trl")
    start = tiny.tapered_model(depth_sampler=[2])
    settings = {"max_steps": 1, "optim": "sgd", "learning_rate": 0.1, "bf16": False} | QUIET
    data = datasets.Dataset.from_dict({"text": tiny.story(8).splitlines()})

    def sft(trainer_class):
        arguments = trl.SFTConfig(str(tmp_path), **settings)
        trainer = trainer_class(copy.deepcopy(start), arguments, train_dataset=data, processing_class=tiny.tokenizer())
        trainer.train()
        return trainer

    class TelescopicSFTTrainer(TelescopicTrainerMixin, trl.SFTTrainer): ...

    with pytest.warns(UserWarning, match="telescopic term is dropped"):
        sft(trl.SFTTrainer)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "depth_sampler")
        mixed = sft(TelescopicSFTTrainer)
    stock = Trainer(start, TrainingArguments(str(tmp_path), **settings), mixed.data_collator, mixed.train_dataset)
    stock.train()
    assert_close(mixed.model.state_dict(), stock.model.state_dict(), atol=1e-5, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_processes_give_the_single_process_result(strategy, tmp_path):
    start = tiny.tapered_model(exit_lens=True, depth_sampler=[2, 4])
    start.save_pretrained(tmp_path / "start")
    distributed_worker.train(tmp_path / "start", tmp_path / "one", "alone")
    commands.process(
        [*commands.TORCHRUN, Path(distributed_worker.__file__), tmp_path / "start", tmp_path / "two", strategy]
    )
    one, two = (AutoModelForCausalLM.from_pretrained(tmp_path / name).state_dict() for name in ("one", "two"))
    assert_close(two, one, atol=1e-5, rtol=1e-4)
    # Only an early exit's own loss reaches its lens.
    moved = (two["model.lens.offsets"] - start.model.lens.offsets).abs().amax((1, 2)) > 1e-4
    assert moved.any() and not moved[[0, 2, 4]].any()


@pytest.mark.slow
def test_the_train_command_runs_on_two_processes(source, text_file, tmp_path):
    options = ["--data", text_file, "--max_steps", 2, "--depth-sampler", "uniform", "--device", "cpu"]
    printed = commands.process([*commands.TORCHRUN, "-m", "tapered", "train", source, tmp_path / "out", *options])
    assert printed.count("2 steps, 2,048 tokens") == 1
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").config.depth_sampler == "uniform"


@pytest.mark.skipif(transformers.__version__ != "5.17.0", reason="there, only the first process loads the weights")
def test_a_sharded_run_resumes(source, text_file, tmp_path):
    command = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        "--num_processes",
        2,
        "--use_fsdp",
        "--fsdp_version",
        2,
    ]
    command += ["--main_process_port", commands.free_port(), "--fsdp_reshard_after_forward", "true"]
    command += [distributed_worker.__file__, "tapered", "train", source, tmp_path / "out", "--data", text_file]
    command += ["--max_steps", 3, "--save_steps", 2, "--device", "cpu", "--resume"]
    with pytest.raises(AssertionError, match="killed"):
        commands.process(command, KILL_AT_STEP="2")
    assert "3 steps" in commands.process(command, KILL_AT_STEP="0")
