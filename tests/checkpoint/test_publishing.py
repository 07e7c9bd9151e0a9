import json
import os
import re
import subprocess
import sys
from pathlib import Path

import commands
import pytest
import tiny
from hub import Hub
from huggingface_hub import ModelCard

from tapered.checkpoint.card import Origin, write_card


@pytest.fixture
def hub():
    with Hub() as server:
        yield server
        server.shutdown()


def test_convert_push_then_load_train_and_save_without_the_package(hub, source, text_file, tmp_path):
    commands.succeed("convert", source, tmp_path / "out", "--dwa", "4x5", "--data", text_file)
    commands.process(
        [*commands.LAUNCHER, "push", tmp_path / "out", "user/model", "--private"], **hub.environment(tmp_path / "a")
    )
    assert hub.commits == {"user/model": 1} and hub.private["user/model"]

    user = [sys.executable, Path(__file__).with_name("downstream_user.py"), "user/model", text_file, tmp_path / "work"]
    seen = json.loads(commands.process(user, **hub.environment(tmp_path / "b")).splitlines()[-1])
    assert "went to the" in seen["text"] and seen["after"] < seen["before"] and seen["dwa_learned"]

    example = re.search(r"```python\n(.*?)```", hub.repos["user/model"]["README.md"].decode(), re.S)[1]
    assert 'name = "user/model"' in example
    shown = commands.process(
        [sys.executable, "-c", commands.WITHOUT_PACKAGE + example], **hub.environment(tmp_path / "b")
    )
    assert "The capital of France is" in shown


def test_both_other_ways_to_push_give_repositories_that_load(hub, source, tmp_path):
    hub.repos["user/a"], hub.commits["user/a"], hub.private["user/a"] = {"pytorch_model.bin": b"stale"}, 0, False
    push = f"""
import tapered, tapered.cli, sys
sys.argv = ["tapered", "convert", {str(source)!r}, {str(tmp_path / "out")!r}, "--schedule", "uniform", "--budget", "2",
            "--push-to-hub", "user/a"]
assert tapered.cli.main() == 0
tapered.convert({str(source)!r}, "uniform", budget=2).push_to_hub("user/b")
assert tapered.convert("user/a", "uniform", budget=2).config.widths == [256] * 6"""
    commands.process([sys.executable, "-c", push], **hub.environment(tmp_path / "a"))
    assert hub.commits["user/a"] == 1 and "pytorch_model.bin" not in hub.repos["user/a"]
    load = """
from transformers import AutoModel
for repo in ("user/a", "user/b"):
    print(AutoModel.from_pretrained(repo, trust_remote_code=True).layers[0].mlp.up_proj.out_features)"""
    widths = commands.process(
        [sys.executable, "-c", commands.WITHOUT_PACKAGE + load], **hub.environment(tmp_path / "b")
    )
    assert widths.split() == ["128", "128"]


def test_a_failed_upload_keeps_the_result(hub, source, tmp_path):
    hub.refuses_commits = True
    command = [
        *commands.LAUNCHER,
        "convert",
        source,
        tmp_path / "out",
        "--schedule",
        "uniform",
        "--push-to-hub",
        "user/a",
    ]
    done = subprocess.run(command, env=os.environ | hub.environment(tmp_path / "a"), capture_output=True, text=True)
    assert done.returncode == 1 and "Traceback" not in done.stderr and "tapered push" in done.stderr
    assert (tmp_path / "out" / "model.safetensors").is_file()


def test_login_is_checked_before_the_work(source, tmp_path):
    assert "hf auth login" in commands.refuse(tmp_path, "convert", source, tmp_path / "out", "--push-to-hub", "user/a")
    assert "hf auth login" in commands.refuse(tmp_path, "push", source, "user/a")
    assert "repository name" in commands.refuse(tmp_path, "push", source, "a/b/c")


def test_the_card_names_the_base_and_keeps_text_as_text(tmp_path):
    origin = Origin({"license": "mit", "base_model": "user/base"})
    write_card(tmp_path, 'a"b\\c', tiny.tapered_model().config, origin, "x ```\n# <script>", "figures")
    card = ModelCard.load(tmp_path / "README.md")
    assert (card.data.base_model, card.data.license, card.data.library_name) == ("user/base", "mit", "transformers")
    assert "````text\nx ```\n# <script>\n````" in card.text and r'name = "a\"b\\c"' in card.text
