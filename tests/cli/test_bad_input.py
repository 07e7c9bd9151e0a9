import json
import shutil
import subprocess
import sys

import commands
import pytest
from safetensors.torch import load_file, save_file


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--widths 64,48", "2 widths for 6 layers"),
        ("--widths 64,48,-1,1,1,1", "width of layer 2"),
        ("--widths 64,x", "not a whole number"),
        ("--widths 2000000000,64,64,64,64,64", "cannot fit in memory"),
        ("--widths 64,64,64,64,64,64 --budget 2", "outright"),
        ("--budget 0", "above 0"),
        ("--budget nan", "finite"),
        ("--budget half", "not a number"),
        ("--budget 0.01", "at least 0.25"),
        ("--start -1", "start is -1"),
        ("--schedule steps", "cosine, linear"),
        ("--schedule measured --reverse", "its own shape"),
        ("--dwa 0x5", "such as 4x5"),
        ("--dwa 4", "such as 4x5"),
        ("--depth-sampler 2,9", "from 1 to 6"),
        ("--depth-sampler often", "log_uniform"),
        ("--samples 0", "samples is 0"),
        ("--seq-len 999", "from 2 to 128"),
        ("--heal-tokens -1", "heal_tokens"),
        ("--device nowhere", "not available"),
        ("--dtype int8", "bfloat16"),
        ("--data missing.txt", "no file"),
        ("--text-column body", "--data"),
        ("--widths 64,64,64,64,64,64 --schedule nonsense", "no schedule"),
        ("--seed -1", "seed is -1"),
        ("--heal_tokens 5", "did you mean --heal-tokens"),
        ("--colour", "unrecognized"),
    ],
)
def test_bad_options(source, tmp_path, options, cause):
    assert cause in commands.refuse(tmp_path, "convert", source, tmp_path / "out", *options.split())


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"model_type": "bert"}, "encoder"),
        ({"model_type": "mamba"}, "no MLP"),
        ({"intermediate_size": [64, 64, 64, 64, 64, 32]}, "invalid"),
        ({"model_type": "jamba"}, "mixture of experts"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantised"),
        ({"auto_map": {"AutoModelForCausalLM": "own.OwnModel"}}, "remote code"),
        ({"intermediate_size": 80}, "misshapen"),
        ({"hidden_size": "wide"}, "invalid"),
    ],
)
def test_bad_configs(source, tmp_path, fields, cause):
    folder = shutil.copytree(source, tmp_path / "source")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | fields))
    assert cause in commands.refuse(tmp_path, "convert", folder, tmp_path / "out")


@pytest.mark.parametrize("damage", ["removed", "truncated", "one tensor short"])
def test_bad_weights(source, tmp_path, damage):
    weights = shutil.copytree(source, tmp_path / "source") / "model.safetensors"
    weights.unlink()
    if damage == "truncated":
        weights.write_bytes((source / weights.name).read_bytes()[:-100])
    elif damage == "one tensor short":
        save_file({k: v for k, v in load_file(source / weights.name).items() if "3.mlp.up" not in k}, weights)
    assert "missing" in commands.refuse(tmp_path, "convert", weights.parent, tmp_path / "out")


@pytest.mark.parametrize("command", ["convert", "train", "analyze", "eval"])
def test_empty_data_is_refused_before_the_weights_are_read(source, tmp_path, command):
    folder = shutil.copytree(source, tmp_path / "source", ignore=shutil.ignore_patterns("*.safetensors"))
    (tmp_path / "empty.txt").write_text("\n \n")
    out = [] if command == "eval" else [tmp_path / "out"]
    assert "is empty" in commands.refuse(tmp_path, command, folder, *out, "--data", tmp_path / "empty.txt")


def test_help_imports_no_heavy_library():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *commands.LAUNCHER[1:], "convert", "--help"], capture_output=True
    )
    assert b"--heal-tokens" in done.stdout and b"torch" not in done.stderr
