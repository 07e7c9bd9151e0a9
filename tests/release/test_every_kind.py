"""A checkpoint of each kind, as a release saved it, loads whole and computes what it did then.

scripts/save_release_checkpoints.py made them. Never regenerate them.
"""

import json
import shutil
import sys
from pathlib import Path

import commands
import pytest
from release import recorded
from safetensors.torch import load_file
from torch.testing import assert_close

import tapered

CHECKPOINTS = Path(__file__).parents[1] / "checkpoints"
COMMITS = ["79a735c"]
KINDS = ["listed", "detected", "mixture", "multimodal", "registered"]
FOLDERS = [CHECKPOINTS / commit / kind for commit in COMMITS for kind in KINDS]

# Its argument lists the arguments of each check, and it prints the module that each one ran.
CHECK_IN_FRESH_PROCESS = """
import json, sys
from release import recorded
print(json.dumps([recorded.check_as_remote_code(*arguments) for arguments in json.loads(sys.argv[1])]))
"""


def label(folder):
    return f"{folder.parent.name}-{folder.name}"


def recording(folder):
    return folder.with_suffix(".safetensors")


def load_with_package(folder, kind):
    """A conversion that keeps the shape is the public way to open any kind with today's code."""
    model = tapered.convert(folder, "keep", trust_remote_code=kind == "registered")
    assert not type(model).__module__.startswith("transformers_modules")
    return model


def modules_run_in_fresh_process(preamble, checks, tmp_path):
    """Check each pair of a folder and its recording, after running `preamble`."""
    jobs = [[str(folder), str(file), str(tmp_path / f"again{index}")] for index, (folder, file) in enumerate(checks)]
    tests_on_path = f"import sys; sys.path.append({str(CHECKPOINTS.parent)!r})\n"
    script = tests_on_path + preamble + CHECK_IN_FRESH_PROCESS
    printed = commands.process([sys.executable, "-c", script, json.dumps(jobs)])
    return json.loads(printed.splitlines()[-1])


@pytest.mark.slow
@pytest.mark.parametrize("folder", FOLDERS, ids=label)
def test_the_package_loads_saves_and_loads_it(folder, tmp_path):
    download = shutil.copytree(folder, tmp_path / "download")
    if folder.name != "registered":  # the package has all that the others need
        for file in download.glob("*.py"):
            file.write_text("raise RuntimeError('stale code ran')")
    converted = load_with_package(download, folder.name)
    recorded.check_outputs(converted, recording(folder))

    model = recorded.load_whole(type(converted), download)
    recorded.check_outputs(model, recording(folder))
    model.save_pretrained(tmp_path / "again")
    recorded.check_outputs(recorded.load_whole(type(converted), tmp_path / "again"), recording(folder))
    saved_again = load_file(tmp_path / "again/model.safetensors")
    assert_close(saved_again, load_file(folder / "model.safetensors"), atol=0, rtol=0)


@pytest.mark.parametrize("commit", COMMITS)
def test_a_command_continues_the_history(commit, tmp_path):
    folder = CHECKPOINTS / commit / "listed"
    commands.succeed("convert", folder, tmp_path / "out", "--schedule", "keep")
    before = json.loads((folder / "tapered_history.json").read_text())["steps"]
    after = json.loads((tmp_path / "out/tapered_history.json").read_text())["steps"]
    assert [step["command"] for step in after] == [*(step["command"] for step in before), "convert"]
    for old, kept in zip(before, after, strict=False):
        assert {field: kept[field] for field in old} == old


@pytest.mark.slow
def test_without_the_package_its_own_code_runs_and_so_does_what_is_saved_over_it(tmp_path):
    checks = []
    for folder in FOLDERS:
        saved_over = shutil.copytree(folder, tmp_path / label(folder))
        load_with_package(folder, folder.name).save_pretrained(saved_over)
        checks += [(folder, recording(folder)), (saved_over, recording(folder))]
    modules = modules_run_in_fresh_process(commands.WITHOUT_PACKAGE, checks, tmp_path)
    assert [module.partition(".")[0] for module in modules] == ["transformers_modules"] * len(checks)


@pytest.mark.slow
def test_the_auto_classes_load_it_beside_the_package_and_the_users_module(tmp_path):
    """Here a release's code runs next to today's, and the user's files must still have the hash that was saved."""
    preamble = f"sys.path.append({str(CHECKPOINTS)!r}); import lab.decoder\n"
    modules = modules_run_in_fresh_process(preamble, [(folder, recording(folder)) for folder in FOLDERS], tmp_path)
    for folder, module in zip(FOLDERS, modules, strict=True):
        if folder.name in ("listed", "registered"):
            assert not module.startswith("transformers_modules")
