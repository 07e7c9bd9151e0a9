import copy
import json
import math

import commands
import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tapered.conversion.notices import say_what_to_expect
from tapered.conversion.options import Options
from tapered.conversion.sample_answers import sample_answers
from tapered.devices import CPU
from tapered.families.lookup import as_tapered_config
from tapered.inference.closeness import closeness

pytestmark = pytest.mark.filterwarnings("ignore:.*calibration tokens are few")


@pytest.fixture(scope="module")
def converted(source, tmp_path_factory):
    """Every window of its data is the same row."""
    folder = tmp_path_factory.mktemp("report")
    row = tiny.story(3)
    ids = tiny.tokenizer()(row, return_tensors="pt").input_ids
    (folder / "same.txt").write_text(row * 16)
    options = ["--data", folder / "same.txt", "--seq-len", ids.shape[1], "--widths", "1,1,1,1,1,1", "--json"]
    return folder / "out", ids, commands.attempt("convert", source, folder / "out", *options)


def test_divergence_and_agreement_are_those_of_the_saved_model(source, converted):
    out, ids, result = converted
    ours, theirs = (
        AutoModelForCausalLM.from_pretrained(each)(ids).logits[0, :-1].softmax(-1) for each in (out, source)
    )
    divergence = (theirs * (theirs / ours).log()).sum(-1).mean().item()
    agreement = (ours.argmax(-1) == theirs.argmax(-1)).float().mean().item()
    report = json.loads(result.out)
    assert report["divergence"] == pytest.approx(divergence, rel=1e-3)
    assert report["next_token_agreement"] == pytest.approx(agreement)
    card = (out / "README.md").read_text()
    assert f"{divergence:.3f} nats" in card and f"{agreement:.1%} of the likeliest" in card


def test_a_chat_models_answers_are_those_that_generate_gives(source, converted):
    out, _, result = converted
    answers = json.loads(result.out)["answers"]
    assert len(answers) == 3
    for folder, side in ((source, "before"), (out, "after")):
        tokenizer = AutoTokenizer.from_pretrained(folder)
        chat = [{"role": "user", "content": answers[0]["request"]}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        with torch.no_grad():
            tokens = AutoModelForCausalLM.from_pretrained(folder).generate(**inputs, max_new_tokens=32)
        expected = tokenizer.decode(tokens[0, inputs.input_ids.shape[1] :]).strip()
        assert answers[0][side] == expected + "..."
        assert repr(answers[0][side]) in (out / "README.md").read_text()


def test_the_cost_of_not_healing_is_said_before_the_work_and_only_when_there_is_one(source, converted, tmp_path):
    before_work = converted[2].err.partition("Weighing")[0]
    assert "removes 98% of the trained neurons" in before_work and "--heal-tokens 200000" in before_work
    lossless = commands.attempt("convert", source, tmp_path / "wide", "--schedule", "uniform", "--budget", 2, "--json")
    assert "--heal-tokens" not in lossless.err
    assert json.loads(lossless.out)["divergence"] is None


@pytest.mark.parametrize(
    "options", [Options(size=0.5, cut="mlp,layers"), Options(size=0.9, answers_only=True, data="a.jsonl")]
)
def test_any_cut_with_no_healing_says_what_one_would_take(options, capsys):
    config = as_tapered_config(tiny.stock_config())
    budget = options.cut_budget(config)
    say_what_to_expect(config, options.target(config, budget), budget, options)
    assert "min on two CPU cores" in capsys.readouterr().err


def test_a_healing_says_what_it_takes_before_it_starts(capsys):
    config = as_tapered_config(tiny.stock_config())
    options = Options(heal_tokens=10**9)
    say_what_to_expect(config, options.target(config), None, options)
    assert capsys.readouterr().err.startswith("This healing takes roughly")


def test_a_template_with_a_token_that_the_model_lacks_gives_no_answers():
    model = tiny.tapered_model()
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([f"<spare{number}>" for number in range(tiny.VOCAB)] + ["<user>"])
    assert sample_answers(model, tokenizer, model, tokenizer, CPU) == []


def test_a_divergence_that_is_not_a_number_is_not_shown_as_none(ids):
    model = tiny.tapered_model().requires_grad_(False)
    broken = copy.deepcopy(model)
    broken.lm_head.weight[0] = math.nan
    assert math.isnan(closeness(broken, model, [ids], CPU).divergence)
