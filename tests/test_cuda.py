"""What only a GPU can show. The commands in the other tests use one too, if there is one.

`python -m benchmarks.gpu` runs these. With TAPERED_TEST_DEVICE=cpu, the CPU stands in wherever it can.
"""

import os
import sys
from pathlib import Path

import commands
import distributed_worker
import numpy as np
import pytest
import tiny
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import tapered
from tapered.data import Tokens

DEVICE = os.environ.get("TAPERED_TEST_DEVICE", "cuda" if torch.cuda.is_available() else None)
pytestmark = pytest.mark.skipif(DEVICE is None, reason="there is no CUDA GPU")
needs_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="the CPU cannot stand in")


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.15)])
def test_logits_gradients_and_decoding_match_the_cpu(family, ids, dtype, tolerance):
    model = tiny.tapered_model(family, depth_sampler=[3], exit_lens=True).train()
    results = []
    for device, precision in (("cpu", torch.float32), (DEVICE, dtype)):
        outputs = model.to(device, precision)(ids.to(device), labels=ids.to(device))
        gradient = torch.autograd.grad(outputs.loss, model.base_model.dwa.offsets)[0]
        results.append([outputs.logits.float().cpu(), gradient.float().cpu()])
    for expected, found in zip(*results, strict=True):
        assert (found - expected).norm() < tolerance * expected.norm()
    assert model.eval().generate(ids.to(DEVICE), exit_depth=4, max_new_tokens=3, min_new_tokens=3).shape == (2, 15)


def test_the_commands_in_bfloat16_agree_with_float32_on_the_cpu(source, tmp_path):
    text = Tokens(np.array(tiny.tokenizer()(tiny.story(600)).input_ids))  # since reading a file needs `datasets`
    there, cut, tuned = {"device": DEVICE, "dtype": "bfloat16"}, tmp_path / "cut", tmp_path / "tuned"
    options = {"samples": 32, "dwa": "1x1", "exit_lens": True, "heal_tokens": 2048}
    tapered.convert_checkpoint(source, cut, data=text, seq_len=32, **options, **there)
    tapered.train(cut, tuned, text, seq_len=32, max_steps=4, depth_sampler="uniform", **there)
    before, after, found = (
        tapered.evaluate(model, text, samples=8, seq_len=32, **place).depths[-1].loss
        for model, place in ((source, {"device": "cpu"}), (tuned, {"device": "cpu"}), (tuned, there))
    )
    assert after < before + 0.3 and found == pytest.approx(after, abs=0.05)
    assert tapered.generate(tuned, "The", raw=True, depth=4, max_new_tokens=4, **there).text


def test_a_conversion_holds_one_layer_on_the_gpu():
    """Given data, and no chat template. To write text or answers, a model that fits is there whole."""
    text = Tokens(np.random.default_rng(0).integers(tiny.VOCAB, size=1024))
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = None
    options = {"data": text, "tokenizer": tokenizer, "device": DEVICE, "samples": 16, "seq_len": 8}
    peaks = []
    for layers in (4, 4, 16):  # the first warms up the libraries' workspaces
        stock = tiny.stock_model(layers=layers, hidden_size=256, intermediate_size=1024)
        if DEVICE != "cuda":
            tapered.convert(stock, **options)
            pytest.skip("the CPU shows that this conversion runs, and not what it holds")
        torch.cuda.reset_peak_memory_stats()
        tapered.convert(stock, **options)
        peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[2] < 1.15 * peaks[1]


@pytest.mark.filterwarnings("error:.*device type different")
def test_a_model_writes_its_calibration_text_where_it_runs():
    model = tapered.convert(tiny.stock_model(), device=DEVICE, samples=16, seq_len=8)
    assert model.config.widths[0] > model.config.widths[-1]


@needs_cuda
def test_fsdp_through_accelerate(tmp_path):
    tiny.tapered_model(exit_lens=True).save_pretrained(tmp_path / "start")
    distributed_worker.train(tmp_path / "start", tmp_path / "cpu", "alone")
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    commands.process([*launch, Path(distributed_worker.__file__), tmp_path / "start", tmp_path / "gpu", "fsdp", "gpu"])
    cpu, gpu = (AutoModelForCausalLM.from_pretrained(tmp_path / name).state_dict() for name in ("cpu", "gpu"))
    assert_close(gpu, cpu, atol=1e-4, rtol=1e-3)
