"""Programs written against a release keep working. scripts/list_release.py made each list, and explains its format."""

import inspect
import json
import pkgutil
import re
from pathlib import Path
from typing import is_typeddict

import pytest

from scripts import list_release

COMMITS = ["79a735c"]
RELEASES = {commit: json.loads(Path(__file__).with_name(f"{commit}.json").read_text()) for commit in COMMITS}


def entries(part):
    """That part of every release's list, as a test case for each key."""
    return [
        pytest.param(key, value, id=f"{commit}-{key}")
        for commit, release in RELEASES.items()
        for key, value in release[part].items()
    ]


def check_parameters(found, released):
    """Every call that the released parameters allowed must still fit, and mean the same."""
    if released is None:
        return
    if is_typeddict(found):
        assert set(released) <= set(list_release.parameters(found))
        return

    signature = inspect.signature(found)
    positional, keywords, required = [], {}, {}
    for text in released:
        stars, name, default = re.fullmatch(r"(\**)(\w+)(?:=(.*))?", text).groups()
        if stars == "**":
            continue
        if stars:
            keywords[name] = name
        else:
            positional.append(name)
        if default is None:
            required[name] = name
        elif default != "..." and name in signature.parameters:
            assert repr(signature.parameters[name].default) == default, f"the default of {name} changed"

    signature.bind(**required)
    bound = signature.bind(*positional, **keywords).arguments
    assert [bound.get(name) for name in positional] == positional


@pytest.fixture(scope="module")
def model():
    return list_release.example_model()


@pytest.fixture(scope="module")
def flags():
    return list_release.flags()


@pytest.mark.parametrize(("path", "released"), entries("names"))
def test_a_released_name_takes_its_arguments(path, released):
    check_parameters(pkgutil.resolve_name(path), released)


@pytest.mark.parametrize(("path", "released"), entries("attributes"))
def test_a_model_has_its_documented_attributes(path, released, model):
    check_parameters(list_release.attribute(model, path), released)


@pytest.mark.parametrize(("command", "released"), entries("flags"))
def test_a_command_takes_its_released_arguments(command, released, flags):
    for name, before in released.items():
        today = flags[command][name]
        assert today["takes"] == before["takes"], name
        assert set(before.get("choices", [])) <= set(today.get("choices", before.get("choices", []))), name
        # A default that is a phrase may be worded anew. One that is a value may not change.
        if re.fullmatch(r"[\w.]+", before.get("default", "")):
            assert re.match(rf"{re.escape(before['default'])}(?![\w.])", today["default"]), name
    for name, today in flags[command].items():
        assert not today.get("required") or released.get(name, {}).get("required"), f"{name} became required"


@pytest.mark.parametrize(
    "changed",
    [
        lambda model, *, seed=0: None,
        lambda depth, model=None, *, seed=0: None,
        lambda model, depth, *, seed=0: None,
        lambda model, depth=1, *, seed=0: None,
        lambda model, depth=None: None,
        lambda model, depth=None, *, seed=0, device: None,
    ],
)
def test_a_breaking_change_is_noticed(changed):
    released = ["model", "depth=None", "*seed=0"]
    check_parameters(lambda model, depth=None, added=1, *, seed=0: None, released)
    with pytest.raises((AssertionError, TypeError)):
        check_parameters(changed, released)
