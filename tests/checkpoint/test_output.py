import errno
import os
import shutil
from pathlib import Path

import commands
import pytest
from safetensors.torch import load_file, save_file

from tapered import TaperedError
from tapered.checkpoint import saving
from tapered.checkpoint.output import staged


@pytest.mark.parametrize("command", ["convert", "train", "analyze", "export"])
def test_outputs_that_would_lose_something(source, text_file, tmp_path, command):
    folder = shutil.copytree(source, tmp_path / "in" / "source")
    data = [] if command == "export" else ["--data", text_file]
    (tmp_path / "full").mkdir()
    (tmp_path / "full" / "notes.txt").write_text("mine")
    (tmp_path / "link").symlink_to(folder)
    assert "--overwrite" in commands.refuse(tmp_path, command, folder, tmp_path / "full", *data)
    assert "is a file" in commands.refuse(
        tmp_path, command, folder, tmp_path / "full" / "notes.txt", *data, "--overwrite"
    )
    for out in (folder, folder.parent, tmp_path / "link"):
        assert "the source" in commands.refuse(tmp_path, command, folder, out, *data, "--overwrite")
    inside = [folder.parent, folder, "--subfolder", "source", *data, "--overwrite"]
    assert "the source" in commands.refuse(tmp_path, command, *inside)


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_a_failure_while_writing_leaves_the_old_output(source, tmp_path, monkeypatch, failure):
    def fail(*_, **__):
        raise failure

    arguments = ["convert", source, tmp_path / "out", "--schedule", "uniform", "--overwrite"]
    commands.succeed(*arguments)
    before = commands.snapshot(tmp_path)
    monkeypatch.setattr(shutil, "copyfile", fail)
    result = commands.attempt(*arguments, "--budget", 2)
    assert result.status != 0 and commands.snapshot(tmp_path) == before
    assert ("disk is full" if isinstance(failure, OSError) else "Interrupted") in result.err


def test_what_appears_in_the_output_during_the_work_is_kept(tmp_path):
    with pytest.raises(TaperedError, match="meanwhile"), staged(tmp_path / "out", overwrite=False) as result:
        for folder in (result, tmp_path / "out"):
            folder.mkdir()
            (folder / "file").write_text(folder.name)
    assert sorted(file.read_text() for file in tmp_path.glob("*/file")) == ["out", "result"]


def test_a_gguf_file_replaces_only_another(source, tmp_path):
    weights = shutil.copytree(source, tmp_path / "source") / "model.safetensors"
    assert "no GGUF" in commands.refuse(tmp_path, "export", weights.parent, weights, "--format", "gguf", "--overwrite")
    for _ in range(2):
        commands.succeed("export", source, tmp_path / "a.gguf", "--overwrite")
        assert (tmp_path / "a.gguf").read_bytes().startswith(b"GGUF")


@pytest.mark.parametrize("command", ["convert", "train", "analyze", "export"])
def test_an_output_that_is_being_written_is_refused(source, text_file, tmp_path, command):
    data = {"export": [], "analyze": ["--data", text_file, "--samples", 16]}.get(command, ["--data", text_file])
    with staged(tmp_path / "new" / "out", overwrite=False) as result:
        assert "Another command" in commands.refuse(tmp_path, command, source, tmp_path / "new" / "out", *data)
        result.mkdir()


def test_a_kill_while_the_result_moves_in_loses_nothing(tmp_path, monkeypatch):
    out, real_move = tmp_path / "out", shutil.move
    out.mkdir()
    for name in ("config.json", "model.safetensors", ".git"):
        (out / name).write_text("old")

    def move(entry, place):
        if place.name == "config.json":
            raise KeyboardInterrupt
        real_move(entry, place)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt), staged(out, overwrite=True) as result:
        patch.setattr(shutil, "move", move)
        result.mkdir()
        for name in ("config.json", "model-1.safetensors"):
            (result / name).write_text("new")
    assert not (out / "config.json").exists()
    with pytest.raises(KeyboardInterrupt), staged(out, overwrite=True):
        raise KeyboardInterrupt
    assert {file.name: file.read_text() for file in tmp_path.glob("*/*")} == {
        ".git": "old",
        "config.json": "new",
        "model-1.safetensors": "new",
    }


def quick(command, text_file):
    data = ["--data", text_file, "--max-tokens", 600, "--seq-len", 16]
    options = {
        "convert": ["--schedule", "keep"],
        "train": [*data, "--max_steps", 2, "--save_total_limit", 1],
        "analyze": [*data, "--samples", 8],
    }
    return options.get(command, [])


@pytest.mark.slow
@pytest.mark.parametrize("command", ["convert", "train", "export", "analyze"])
def test_overwrite_replaces_only_a_checkpoints_files(source, text_file, tmp_path, command):
    mine = [
        ".git/HEAD",
        "notes.md",
        "layers.py",
        "model-backup.safetensors",
        "checkpoint-ideas/a.txt",
        "adapter/why.md",
    ]
    mine += ["train_tapered.py", "checkpoint-best/a.txt", "license_key.txt"]
    stale = ["pytorch_model.bin", "adapter_config.json", "adapter/adapter_config.json", "vocab.json", "gpt2_tapered.py"]
    stale += ["additional_chat_templates/tools.jinja", "model-00001-of-00002.safetensors", "NOTICE", "config.json"]
    for name in mine + stale:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("old")
    commands.succeed(command, source, tmp_path, "--overwrite", *quick(command, text_file))
    left = [name for name in mine + stale if (tmp_path / name).exists() and (tmp_path / name).read_bytes() == b"old"]
    assert left == (mine + stale if command == "analyze" else mine)


@pytest.mark.parametrize("command", ["convert", "train"])
def test_an_output_that_is_a_mount_point_is_written(source, text_file, tmp_path, monkeypatch, command):
    out, real_rename = tmp_path / "out", os.rename
    (out / "lost+found").mkdir(parents=True)

    def rename(old, new):
        if out in (Path(old), Path(new)) or Path(old).is_relative_to(out) != Path(new).is_relative_to(out):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        real_rename(old, new)

    monkeypatch.setattr(os.path, "ismount", lambda path: Path(path) == out)
    monkeypatch.setattr(os, "rename", rename)
    commands.succeed(command, source, out, *quick(command, text_file))
    assert commands.scores(out, text_file)["loss"] < 2 and not list(tmp_path.rglob("*.partial"))


def test_a_result_that_cannot_move_in_waits_for_the_next_run(source, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "move", full)
        assert "It is safe in" in commands.attempt("export", source, tmp_path / "a.gguf").err
    assert "now in" in commands.attempt("export", source, tmp_path / "a.gguf").err
    assert [file.read_bytes()[:4] for file in tmp_path.iterdir()] == [b"GGUF"]


@pytest.mark.parametrize("command", ["convert", "train", "export"])
def test_a_result_that_differs_on_disk_is_not_put_in_place(source, text_file, tmp_path, monkeypatch, command):
    def save_badly(model, folder, real=saving.save_weights):
        real(model, folder)
        tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
        tensors["model.norm.weight"][-1] += 1e-3
        save_file(tensors, folder / "model.safetensors")

    monkeypatch.setattr(saving, "save_weights", save_badly)
    result = commands.attempt(command, source, tmp_path / "out", *quick(command, text_file))
    assert "model.norm.weight differs" in result.err and not (tmp_path / "out" / "config.json").exists()


@pytest.mark.slow
@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="it reads Linux's list of mapped files")
@pytest.mark.parametrize(
    "line",
    [
        "convert --data TEXT --budget 0.5 --samples 4 --seq-len 32 --exit-lens",
        "convert --data TEXT --budget 0.5 --samples 4 --seq-len 32 --heal-tokens 300",
        "convert --data ROWS --size 0.6 --answers-only --max-tokens 2000 --heal-tokens 9000",
        "train --data TEXT --max_steps 1 --seq-len 16",
        "train --data TEXT --max_steps 1 --seq-len 16 --lora",
        "export",
    ],
)
def test_no_file_is_removed_or_moved_while_it_is_mapped(source, text_file, rows_file, tmp_path, monkeypatch, line):
    commands.succeed("convert", source, tmp_path / "in", "--widths", "64,64,64,64,64,80")
    mapped = []

    def watched(real):
        def call(path, *args, **kwargs):
            maps = Path("/proc/self/maps").read_text()
            mapped.extend([path] if f"{path}/" in maps or f"{path}\n" in maps else [])
            return real(path, *args, **kwargs)

        return call

    for module, name in ((shutil, "rmtree"), (os, "rename"), (Path, "unlink")):
        monkeypatch.setattr(module, name, watched(getattr(module, name)))
    command, *options = ({"TEXT": text_file, "ROWS": rows_file}.get(word, word) for word in line.split())
    commands.succeed(command, tmp_path / "in", tmp_path / "out", *options)
    assert mapped == []


def test_a_clones_own_readme_and_licence_outlive_every_overwrite(source, tmp_path):
    bare, out = shutil.copytree(source, tmp_path / "bare"), tmp_path / "out"
    (bare / "LICENSE").rename(bare / "Some LICENSE AGREEMENT.txt")
    out.mkdir()
    for name in ("README.md", "LICENSE", "vocab.txt"):
        (out / name).write_text("mine")
    commands.succeed("convert", bare, out, "--schedule", "keep", "--overwrite")
    assert (out / "Some LICENSE AGREEMENT.txt").exists()
    (bare / "Some LICENSE AGREEMENT.txt").unlink()
    commands.succeed("convert", bare, out, "--schedule", "keep", "--overwrite")
    mine = sorted(file.name for file in out.iterdir() if file.read_bytes() == b"mine")
    assert mine == ["LICENSE", "README.md.1.old", "vocab.txt.1.old"] and not list(out.glob("Some*"))


def test_a_move_that_failed_half_way_ends_whole_even_if_the_output_was_removed(
    source, text_file, tmp_path, monkeypatch
):
    def move(entry, place, real=shutil.move):
        if place.name == "config.json":
            raise OSError(errno.ENOSPC, "No space left on device")
        real(entry, place)

    arguments = ["train", source, tmp_path / "out", *quick("train", text_file)]
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "move", move)
        assert "It is safe" in commands.attempt(*arguments).err
    shutil.rmtree(tmp_path / "out")
    assert "now in" in commands.attempt(*arguments, "--resume").err
    assert commands.scores(tmp_path / "out", text_file)["loss"] < 2 and len(list(tmp_path.iterdir())) == 1


def test_a_finished_result_is_not_taken_for_one_with_other_options(source, tmp_path, monkeypatch):
    def killed(result, out):
        raise KeyboardInterrupt

    command = ["convert", source, tmp_path / "out", "--schedule", "keep"]
    with monkeypatch.context() as patch:
        patch.setattr("tapered.checkpoint.output._move_in", killed)
        assert commands.attempt(*command).status == 130
    result = commands.attempt(*command, "--dwa", "1x1")
    assert result.status != 0 and "with other options" in result.err
    assert '"dwa_period": null' in (tmp_path / "out/config.json").read_text()
