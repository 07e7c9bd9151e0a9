import errno
import shutil

import commands
import pytest
from transformers import PreTrainedTokenizerBase

from tapered import TaperedError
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


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_a_failure_while_writing_leaves_the_old_output(source, tmp_path, monkeypatch, failure):
    def fail(*_, **__):
        raise failure

    arguments = ["convert", source, tmp_path / "out", "--schedule", "uniform", "--overwrite"]
    commands.succeed(*arguments)
    before = commands.snapshot(tmp_path)
    monkeypatch.setattr(PreTrainedTokenizerBase, "save_pretrained", fail)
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
        if entry.name == "config.json":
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
