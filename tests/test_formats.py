"""Checkpoints saved by every release must load whole. Never regenerate the files in checkpoints/."""

import json
import shutil
from pathlib import Path

import cli
import pytest
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from tapered.configuration import FORMAT_VERSION

CHECKPOINTS = Path(__file__).with_name("checkpoints")


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_saved_checkpoint_gives_its_saved_logits(version):
    model, report = AutoModelForCausalLM.from_pretrained(CHECKPOINTS / f"v{version}", output_loading_info=True)
    assert not any(report.values())
    expected = load_file(CHECKPOINTS / f"v{version}" / "expected.safetensors")
    assert_close(model(expected["ids"]).logits, expected["default"], atol=1e-4, rtol=1e-4)
    for depth, logits in enumerate(expected["by_depth"], 1):
        assert_close(model(expected["ids"], exit_depth=depth).logits, logits, atol=1e-4, rtol=1e-4)


def test_a_newer_format_gets_a_clear_error(tmp_path):
    folder = shutil.copytree(CHECKPOINTS / "v1", tmp_path / "newer")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"tapered_format_version": 99, "dwa_period": "new"}))
    with pytest.raises(ValueError, match=r"format version 99.*Upgrade"):
        AutoModelForCausalLM.from_pretrained(folder)
    assert "format version 99" in cli.refuse(tmp_path, "plan", folder)
