import json
import re
import shutil
import sys
from pathlib import Path

import commands
import pytest
import tiny
from huggingface_hub import ModelCard

import tapered
from tapered.checkpoint.card import Origin, write_card


@pytest.mark.slow
def test_convert_push_then_load_train_and_save_without_the_package(hub, source, text_file, tmp_path):
    commands.succeed("convert", source, tmp_path / "out", "--dwa", "4x5", "--data", text_file)
    commands.succeed("push", tmp_path / "out", "user/model", "--private")
    assert hub.commits == {"user/model": 1} and hub.private["user/model"]

    user = [sys.executable, Path(__file__).with_name("downstream_user.py"), "user/model", text_file, tmp_path / "work"]
    seen = json.loads(commands.process(user, **hub.environment(tmp_path / "b")).splitlines()[-1])
    assert "went to the" in seen["text"] and seen["after"] < seen["before"] and seen["dwa_learned"]

    example = re.search(r"```python\n(.*?)```", hub.repos["user/model"]["README.md"].decode(), re.S)[1]
    assert 'name = "user/model"' in example
    shown = commands.process(
        [sys.executable, "-c", commands.WITHOUT_PACKAGE + example], **hub.environment(tmp_path / "b")
    )
    assert "<user> What is the capital of France?\n<assistant>" in shown


@pytest.mark.slow
def test_both_other_ways_to_push_give_repositories_that_load(hub, source, tmp_path):
    hub.repos["user/a"], hub.commits["user/a"], hub.private["user/a"] = {"pytorch_model.bin": b"stale"}, 0, False
    options = ["--schedule", "uniform", "--budget", 2, "--push-to-hub", "user/a"]
    assert commands.succeed("convert", source, tmp_path / "out", *options).endswith("/user/a\n")
    tapered.convert(source, "uniform", budget=2).save_pretrained(tmp_path / "saved", push_to_hub=True, repo_id="user/b")
    assert tapered.convert("user/a", "uniform", budget=2).config.widths == [256] * 6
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
    done = commands.attempt("convert", source, tmp_path / "out", "--schedule", "uniform", "--push-to-hub", "user/a")
    assert done.status == 1 and "Storage quota reached" in done.err and "tapered push" in done.err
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
    assert "````bash\nx ```\n# <script>\n````" in card.text and r'name = "a\"b\\c"' in card.text


def test_the_repository_matches_the_checkpoints_files_and_keeps_its_others(hub, source, tmp_path):
    commands.succeed("convert", source, out := tmp_path / "out", "--schedule", "keep")
    checkpoint = {file.name for file in out.iterdir()}
    for name in (
        "training_args.bin",
        "notes.md",
        "secret.py",
        "checkpoint-5/optimizer.pt",
        "adapter/adapter_config.json",
    ):
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_text(json.dumps({"base_model_name_or_path": str(source)}))
    assert "notes.md, secret.py, training_args.bin" in commands.attempt("push", out, "user/a").err
    assert set(hub.repos["user/a"]) == checkpoint | {"adapter/adapter_config.json"}

    assert not [name for name, content in hub.repos["user/a"].items() if str(source.parent).encode() in content]

    hub.repos["user/a"] |= {"NOTICE": b"", "demo.png": b"", ".gitattributes": b"", "adapter_config.json": b"{}"}
    shutil.rmtree(out / "adapter")
    (out / "chat_template.jinja").unlink()
    commands.succeed("push", out, "user/a")
    assert set(hub.repos["user/a"]) == checkpoint - {"chat_template.jinja"} | {"NOTICE", "demo.png", ".gitattributes"}


def test_private_refuses_a_public_repository_even_if_it_is_empty(hub, source, tmp_path):
    hub.repos["user/a"], hub.commits["user/a"], hub.private["user/a"] = {}, 0, False
    assert "is public" in commands.refuse(tmp_path, "push", source, "user/a", "--private")
    assert "is public" in commands.refuse(
        tmp_path, "convert", source, tmp_path / "o", "--push-to-hub", "user/a", "--private"
    )
    assert hub.repos["user/a"] == {}


@pytest.mark.parametrize(
    ("auth", "failures", "cause"),
    [
        ({"role": "read"}, {}, "can only read"),
        ({"role": "fineGrained", "fineGrained": {"scoped": [{"permissions": ["repo.content.read"]}]}}, {}, "only read"),
        ({}, {"/repos/create": 403}, "The reason that the Hub gives"),
        ({}, {"/preupload/": 403}, "The reason that the Hub gives"),
    ],
)
def test_a_refusal_by_the_hub_comes_before_the_work(hub, source, tmp_path, auth, failures, cause):
    hub.auth, hub.failures = {"accessToken": auth}, failures
    assert cause in commands.refuse(tmp_path, "convert", source, tmp_path / "out", "--push-to-hub", "user/a")
