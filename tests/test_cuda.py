"""What only a GPU can show. The commands in the other tests use one too, if there is one."""

import sys
from pathlib import Path

import commands
import distributed_worker
import pytest
import tiny
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import tapered

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.15)])
def test_logits_gradients_and_decoding_match_the_cpu(family, ids, dtype, tolerance):
    model = tiny.tapered_model(family, depth_sampler=[3], exit_lens=True).train()
    results = []
    for device, precision in (("cpu", torch.float32), ("cuda", dtype)):
        outputs = model.to(device, precision)(ids.to(device), labels=ids.to(device))
        gradient = torch.autograd.grad(outputs.loss, model.base_model.dwa.offsets)[0]
        results.append([outputs.logits.float().cpu(), gradient.float().cpu()])
    for expected, found in zip(*results, strict=True):
        assert (found - expected).norm() < tolerance * expected.norm()
    assert model.eval().generate(ids.cuda(), exit_depth=4, max_new_tokens=3, min_new_tokens=3).shape == (2, 15)


def test_a_conversion_holds_one_layer_on_the_gpu():
    peaks = []
    for layers in (4, 4, 16):  # the first warms up the libraries' workspaces
        stock = tiny.stock_model(layers=layers, hidden_size=256, intermediate_size=1024)
        torch.cuda.reset_peak_memory_stats()
        tapered.convert(stock, device="cuda", samples=16, seq_len=8)
        peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[2] < 1.15 * peaks[1]


def test_fsdp_through_accelerate(tmp_path):
    tiny.tapered_model(exit_lens=True).save_pretrained(tmp_path / "start")
    distributed_worker.train(tmp_path / "start", tmp_path / "cpu", "alone")
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    commands.process([*launch, Path(distributed_worker.__file__), tmp_path / "start", tmp_path / "gpu", "fsdp", "gpu"])
    cpu, gpu = (AutoModelForCausalLM.from_pretrained(tmp_path / name).state_dict() for name in ("cpu", "gpu"))
    assert_close(gpu, cpu, atol=1e-4, rtol=1e-3)
