"""A model remembers how its prompts end, and says so to whoever asks it otherwise."""

import warnings

import pytest
import tiny

import tapered

OTHERWISE = r"prompts that end with '\\n'"


def ended(rows, ending):
    return [row | {"prompt": row["prompt"] + ending} for row in rows]


@pytest.fixture(scope="module")
def model(source, tmp_path_factory):
    out = tmp_path_factory.mktemp("ended") / "model"
    rows = ended(tiny.requests(4), " \n") + ended(tiny.requests(4), "\n")
    tapered.train(source, out, rows, answers_only=True, max_steps=1)
    return out


ASKINGS = {
    "generate": lambda model, rows: tapered.generate(model, rows[0]["prompt"], raw=True, max_new_tokens=1),
    "exact match": lambda model, rows: tapered.evaluate(model, rows, answers_only=True),
    "metric": lambda model, rows: tapered.evaluate(model, rows, metric="json", max_new_tokens=1),
}


@pytest.mark.parametrize("ask", ASKINGS.values(), ids=ASKINGS)
def test_only_a_prompt_that_ends_otherwise_is_warned_of(model, ask):
    with pytest.warns(UserWarning, match=OTHERWISE):
        ask(model, tiny.requests(1) + ended(tiny.requests(1), "\n"))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", f".*{OTHERWISE}")
        ask(model, ended(tiny.requests(2), "\n"))


def test_shrink_warns_before_its_work(model, tmp_path):
    with pytest.warns(UserWarning, match=OTHERWISE), pytest.raises(tapered.TaperedError, match="16"):
        tapered.shrink(model, tmp_path / "out", [{"prompt": "The cat"}])


def test_the_card_shows_the_ending(model):
    assert "prompt = prompt.rstrip() + '\\n'" in (model / "README.md").read_text()


def test_the_weights_can_be_read_by_whoever_can_read_the_config(model):
    assert (model / "model.safetensors").stat().st_mode == (model / "config.json").stat().st_mode
