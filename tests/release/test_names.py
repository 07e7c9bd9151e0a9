"""Programs written against a release keep working. Each JSON file here lists one release's names, and never changes.

In a list of parameters, `*` marks one that is given by keyword, and `...` a default that is not a literal.
"""

import importlib
import inspect
import json
import pkgutil
import re
from pathlib import Path

import commands
import pytest
import tiny
import torch
from transformers import AutoModelForSequenceClassification

RELEASE = json.loads(Path(__file__).with_name("1842beb.json").read_text())
# Parts of the machinery that made classes at run time, which no page named and no public function took or returned.
MACHINERY = {"tapered.dwa:BufferedStack", "tapered.dwa:PlainStack", "tapered.layers:layer_class"}


@pytest.mark.parametrize("name", sorted(RELEASE["names"].keys() - MACHINERY))
def test_a_released_function_or_class_takes_its_arguments(name):
    found = pkgutil.resolve_name(name)
    if (released := RELEASE["names"][name]) is None:
        return
    signature = inspect.signature(found)
    positional, keywords = [], {}
    for text in released:
        star, parameter, default = re.fullmatch(r"(\*?)(\w+)(?:=(.*))?", text).groups()
        keywords.update({parameter: parameter}) if star else positional.append(parameter)
        if (name, parameter) == ("tapered.families:Family", "adapter"):  # Family's hook for that machinery
            positional.pop()
        if default not in (None, "...", "None") and parameter in signature.parameters:
            assert repr(signature.parameters[parameter].default) == default, parameter
    bound = signature.bind(*positional, **keywords).arguments
    assert [bound[parameter] for parameter in positional] == positional


@pytest.mark.parametrize("command", RELEASE["flags"])
def test_released_flags_remain(command):
    assert set(RELEASE["flags"][command]) <= set(re.findall(r"--[\w-]+", commands.succeed(command, "--help")))


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "prefix"), RELEASE["families"].items())
def test_released_classes_are_where_they_were(model_type, prefix, ids):
    config = tiny.tapered_model(model_type).config
    assert type(config) is getattr(importlib.import_module("tapered.configuration"), f"Tapered{prefix}Config")
    for kind in ("Model", "ForCausalLM", "ForSequenceClassification"):
        model = getattr(importlib.import_module("tapered.modeling"), f"Tapered{prefix}{kind}")(config)
        assert model(ids, exit_depth=2)[0].isfinite().all()
    classifier, mask = AutoModelForSequenceClassification.from_config(config).eval(), torch.ones_like(ids)
    assert torch.equal(classifier(ids, mask).logits, classifier(input_ids=ids, attention_mask=mask).logits)
