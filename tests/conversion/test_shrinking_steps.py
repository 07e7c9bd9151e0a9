import copy

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

import tapered
from tapered.conversion.cutting import resizing, shrinking, surgeon
from tapered.conversion.options import Options
from tapered.conversion.pipeline import Conversion

# With fewer neurons, which ones stay is luck, and that moves the loss more than a step does.
SETTINGS = {"widths": [8] * 6, "samples": 200, "seq_len": 32, "dtype": "float32"}


@pytest.mark.slow
def test_each_of_the_three_steps_lowers_the_held_out_loss(text_file, monkeypatch):
    stock = tiny.trained_model()
    ids = torch.tensor(tiny.tokenizer()(tiny.story(400, seed=99)).input_ids[:4096]).view(-1, 32)

    def loss():
        model = tapered.convert(stock, data=text_file, tokenizer=tiny.tokenizer(), **SETTINGS)
        return model(ids, labels=ids).loss.item()

    losses, real_refit = [loss()], surgeon.refit

    def no_refit(gram, outgoing, gone):
        kept, _ = real_refit(gram, outgoing, gone)
        return kept, outgoing[:, kept]

    last_to_first = ((resizing, "match_predictions", None), (shrinking, "tune", None), (surgeon, "refit", no_refit))
    for module, step, stand_in in last_to_first:
        monkeypatch.setattr(module, step, stand_in or (lambda *_: None))
        losses.append(loss())
    assert losses[0] < losses[1] < losses[2] < losses[3]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*calibration tokens are few")
def test_no_stage_changes_a_config_that_it_was_given(source, text_file):
    model = tapered.convert(AutoModelForCausalLM.from_pretrained(source), "keep")
    options = Options(schedule="measured", budget=0.75, data=text_file, samples=4, heal_tokens=500, exit_lens=True)
    conversion = Conversion(model.config, options, tiny.tokenizer())
    before = copy.deepcopy([model.config.to_dict(), conversion.target.to_dict()])
    conversion.run(model)
    assert [model.config.to_dict(), conversion.target.to_dict()] == before
