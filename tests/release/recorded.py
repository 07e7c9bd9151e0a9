"""Holds a released checkpoint to the outputs that scripts/save_release_checkpoints.py recorded for it.

It needs nothing of the package, so a fresh process can use it to check a checkpoint's own code.
"""

import warnings

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

DEPTHS = (1, 2, 3)


def auto_class(recording):
    has_picture = "inputs.pixel_values" in load_file(recording)
    return AutoModelForImageTextToText if has_picture else AutoModelForCausalLM


def load_whole(loader, folder, **options):
    model, report = loader.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), (folder, report)
    return model


@torch.no_grad()
def check_outputs(model, recording):
    recorded = load_file(recording)
    inputs = {name.removeprefix("inputs."): value for name, value in recorded.items() if name.startswith("inputs.")}
    for depth in DEPTHS:
        tokens = recorded[f"tokens.{depth}"]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The exit at depth")
            logits = model(**inputs, exit_depth=depth).logits
            written = model.generate(**inputs, exit_depth=depth, max_length=tokens.shape[1])
        torch.testing.assert_close(logits, recorded[f"logits.{depth}"], atol=1e-4, rtol=1e-4)
        assert written.tolist() == tokens.tolist()


def check_as_remote_code(folder, recording, again):
    """Load with `trust_remote_code`, save to `again`, and load that. Returns the module that the first load ran."""
    first = load_whole(auto_class(recording), folder, trust_remote_code=True)
    check_outputs(first, recording)
    first.save_pretrained(again)
    check_outputs(load_whole(auto_class(recording), again, trust_remote_code=True), recording)
    return type(first).__module__
