import copy
import json

import commands
import pytest
import tiny
import torch
from huggingface_hub import ModelCard
from torch.nn.functional import cross_entropy
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

import tapered
from tapered.conversion.cutting import surgeon
from tapered.conversion.healing import training as healing
from tapered.conversion.sizing.choosing import allocate
from tapered.surgery.neurons import Neurons

SMALL = {"samples": 16, "seq_len": 32, "dtype": "float32"}
pytestmark = pytest.mark.filterwarnings("ignore:The exit at depth", "ignore:.*calibration tokens are few")


def divergence(model, reference, ids):
    logs = [m(ids).logits.float().log_softmax(-1) for m in (model, reference)]
    return torch.nn.functional.kl_div(*logs, log_target=True, reduction="sum").item() / ids.numel()


def held_out_ids():
    return torch.tensor(tiny.tokenizer()(tiny.story(100, seed=99)).input_ids[:512]).view(-1, 32)


def test_growing_changes_no_output_and_the_new_neurons_learn(family, ids):
    stock = tiny.stock_model(family)
    before = copy.deepcopy(stock.state_dict())
    model = tapered.convert(stock, widths=[96, 80, 64, 64, 64, 72], dwa="2x2")
    assert_close(stock.state_dict(), before, atol=0, rtol=0)
    assert_close(model(ids).logits, stock(ids).logits, atol=1e-4, rtol=1e-4)

    neurons = Neurons(model.base_model.decoder_layers[0], model.config.family.mlp)
    optimizer = torch.optim.SGD(model.train().parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimizer.step()
    assert neurons.outgoing()[:, 64:96].abs().sum(0).gt(0).float().mean() > 0.9
    assert all(
        projection.weight.grad.count_nonzero() > 0.9 * projection.weight.numel() for projection in neurons.inputs
    )


def test_an_rwkv_that_has_run_converts_to_the_same_model(ids):
    stock = tiny.stock_model("rwkv")
    expected = stock(ids).logits  # which makes the stock model divide its own weights
    assert torch.equal(tapered.convert(stock, "uniform")(ids).logits, expected)


def test_shrinking_beats_dropping_the_smallest_activations(family, text_file):
    stock, ids = tiny.stock_model(family), held_out_ids()
    widths = [64, 64, 48, 64, 48, 32]
    model = tapered.convert(stock, widths=widths, data=text_file, tokenizer=tiny.tokenizer(), **SMALL)
    assert model.config.widths == widths

    pruned, spec = tapered.convert(stock, "uniform"), model.config.family.mlp
    for layer, width in zip(pruned.base_model.decoder_layers, widths, strict=True):
        Neurons(layer, spec).output.register_forward_pre_hook(
            lambda _, args, width=width: args[0] * (args[0].norm(dim=(0, 1)).argsort().argsort() >= 64 - width)
        )
    assert divergence(model, stock, ids) < divergence(pruned, stock, ids)


def test_the_refit_is_least_squares_and_selection_is_greedy():
    activations, outgoing = torch.randn(200, 12).double() @ torch.randn(12, 12).double(), torch.randn(5, 12).double()
    gram, target = activations.T @ activations, activations @ outgoing.T

    def solve(kept):
        weights = torch.linalg.lstsq(activations[:, kept], target).solution
        return weights.T, (activations[:, kept] @ weights - target).square().sum()

    order, costs = surgeon.removal_order(gram.inverse(), outgoing, 12, 4)
    kept = list(range(12))
    for gone in order.tolist():
        assert gone == min(kept, key=lambda neuron: solve([k for k in kept if k != neuron])[1])
        kept.remove(gone)
    assert_close(surgeon.refit(gram, outgoing, order)[1], solve(kept)[0])
    assert_close(costs.sum(), solve(kept)[1])


def test_dead_and_duplicate_neurons_go_first(source, text_file):
    stock = AutoModelForCausalLM.from_pretrained(source)
    with torch.no_grad():
        for layer in stock.model.layers:
            for projection in (layer.mlp.gate_proj, layer.mlp.up_proj):
                projection.weight[:8] = 0
                projection.weight[8:16] = projection.weight[16:24]
    model = tapered.convert(stock, widths=[48] * 6, data=text_file, **SMALL)
    assert divergence(model, stock, held_out_ids()) < 1e-3


def test_a_handful_of_tokens_warns_and_stays_finite(source, tmp_path):
    (tmp_path / "few.txt").write_text(tiny.story(2))
    with pytest.warns(UserWarning, match="calibration tokens are few"):
        model = tapered.convert(source, data=tmp_path / "few.txt")
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_activations_past_float16_are_fitted_in_float32(source, text_file):
    stock = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float16)
    with torch.no_grad():
        stock.model.layers[5].mlp.up_proj.weight.mul_(1e4)
        stock.model.layers[5].mlp.gate_proj.weight.mul_(1e3)
    model = tapered.convert(stock, data=text_file, **SMALL)
    assert model.dtype == torch.float16 and all(parameter.isfinite().all() for parameter in model.parameters())


def test_nan_weights_are_refused(source, text_file):
    stock = AutoModelForCausalLM.from_pretrained(source)
    stock.model.layers[1].mlp.up_proj.weight.data[0, 0] = torch.nan
    with pytest.raises(tapered.TaperedError, match="NaN"):
        tapered.convert(stock, data=text_file, **SMALL)


def test_the_seed_fixes_the_checkpoint_and_spares_the_callers_generator(source):
    state = torch.get_rng_state()
    first, second, other = (tapered.convert(source, seed=seed, **SMALL).state_dict() for seed in (0, 0, 1))
    assert torch.equal(torch.get_rng_state(), state)
    assert_close(first, second, atol=0, rtol=0)
    assert any(not torch.equal(first[name], other[name]) for name in first)


def test_a_model_writes_its_own_text(family):
    report = tapered.convert(tiny.stock_model(family), samples=4, seq_len=16).conversion_report
    assert report.own_text and set(report.losses) == {"source", "converted"}


def test_a_tapered_source_keeps_its_trained_dwa_and_has_its_lens_refitted(text_file):
    source = tiny.tapered_model(exit_lens=True)
    model = tapered.convert(
        source, widths=[96, 80, 64, 48, 48, 16], data=text_file, tokenizer=tiny.tokenizer(), **SMALL
    )
    assert torch.equal(model.model.dwa.offsets, source.model.dwa.offsets)
    refitted = tapered.convert(model, "keep", exit_lens=True, data=text_file, tokenizer=tiny.tokenizer(), **SMALL)
    assert_close(model.model.lens.offsets, refitted.model.lens.offsets)
    assert torch.equal(tapered.convert(source, "keep").model.lens.offsets, source.model.lens.offsets)
    assert divergence(model, source, held_out_ids()) < 0.02
    with pytest.raises(tapered.TaperedError, match="trained DWA"):
        tapered.convert(source, widths=tiny.WIDTHS, dwa="3x3")


def test_keep_adds_a_feature_to_uneven_widths(ids):
    source = tiny.tapered_model(dwa="none")
    assert_close(tapered.convert(source, "keep", dwa="2x2")(ids).logits, source(ids).logits)


def test_an_untrained_dwa_pattern_can_change(source):
    model = tapered.convert(tapered.convert(source, "uniform", dwa="1x1"), "uniform", dwa="2x3")
    assert torch.equal(model.model.dwa.matrix(), torch.eye(7))
    assert tapered.convert(model, "uniform", dwa="none").model.dwa is None


def test_the_measured_schedule_cuts_where_nothing_is_lost(source, text_file):
    stock = AutoModelForCausalLM.from_pretrained(source)
    with torch.no_grad():
        for index in (1, 4):
            stock.model.layers[index].mlp.down_proj.weight.mul_(1e-4)
    model = tapered.convert(stock, "measured", budget=0.75, data=text_file, **SMALL)
    assert model.config.widths == [64, 16, 64, 64, 16, 64]
    assert sum(tapered.convert(stock, "measured", budget=1.5, data=text_file, **SMALL).config.widths) == 576


def test_allocation_is_exact_from_uneven_widths():
    curves = [torch.linspace(1, 2, width) * scale for width, scale in ((70, 1), (64, 100), (40, 1))]
    assert allocate(curves, 96) == [16, 64, 16]
    assert sum(allocate(curves, 160)) == 160


def test_the_command_keeps_what_the_source_had(source, text_file, tmp_path):
    half = tmp_path / "half"
    commands.succeed("convert", source, half, "--schedule", "uniform")
    AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16).save_pretrained(half, max_shard_size="50KB")
    (half / "model.safetensors").unlink(missing_ok=True)
    out = tmp_path / "new" / "out"
    printed = commands.succeed("convert", half, out, "--data", text_file, "--widths", "1,1,1,1,1,1", "--samples", 16)

    model = AutoModelForCausalLM.from_pretrained(out)
    assert model.dtype == torch.bfloat16 and model.generation_config.repetition_penalty == 1.01
    assert AutoTokenizer.from_pretrained(out).chat_template == tiny.CHAT_TEMPLATE
    assert (out / "LICENSE").read_text() == (source / "LICENSE").read_text()
    card = ModelCard.load(out / "README.md")
    assert (
        card.data.license == "mit"
        and "--widths 1,1,1,1,1,1" in card.text
        and printed.partition("\nTime")[0] in card.text
    )
    assert "got worse" in printed and "--heal-tokens" in printed
    assert sorted(path.name for path in tmp_path.iterdir()) == ["half", "new"]


def test_the_reported_loss_is_the_models_own(source, tmp_path):
    row = tiny.story(3)
    length = len(tiny.tokenizer()(row).input_ids)
    (tmp_path / "same.txt").write_text(row * 16)
    model = tapered.convert(source, data=tmp_path / "same.txt", seq_len=length, dtype="float32")
    ids = tiny.tokenizer()(row, return_tensors="pt").input_ids
    assert model.conversion_report.losses["converted"] == pytest.approx(model(ids, labels=ids).loss.item(), abs=1e-4)


@pytest.mark.slow
def test_plan_needs_no_weights(tmp_path):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    tiny.stock_config(layers=80, vocab_size=128256, **sizes).save_pretrained(tmp_path)
    plan = json.loads(commands.succeed("plan", tmp_path, "--json"))
    assert plan["parameters_before"] == plan["parameters_after"] == 70_553_706_496  # Llama 3 70B
    assert (plan["widths"][0], plan["widths"][-1]) == (43008, 14336)
    assert "####" in commands.succeed("plan", tmp_path)
    assert "needs the weights" in commands.refuse(tmp_path, "plan", tmp_path, "--schedule", "measured")


@pytest.mark.slow
def test_healing_helps_and_trains_dwa(source, text_file):
    model = tapered.convert(source, widths=[1] * 6, dwa="2x2", data=text_file, heal_tokens=20000, **SMALL)
    losses = model.conversion_report.losses
    assert losses["healed"] < losses["converted"] and model.model.dwa.offsets.any()
    assert all(parameter.requires_grad for parameter in model.parameters()) and not model.training


@pytest.mark.slow
def test_healing_that_hurts_is_discarded(source, text_file, monkeypatch, tmp_path):
    monkeypatch.setattr(healing, "_typical_weight", lambda model: 200.0)
    report = tapered.convert_checkpoint(source, tmp_path / "out", data=text_file, heal_tokens=3000, **SMALL)
    model, stock = (AutoModelForCausalLM.from_pretrained(folder) for folder in (tmp_path / "out", source))
    assert "discarded" in str(report)
    assert ModelCard.load(tmp_path / "out" / "README.md").text.startswith("\n# tiny-llama, reshaped (")
    assert_close(
        model.model.layers[5].self_attn.state_dict(), stock.model.layers[5].self_attn.state_dict(), atol=0, rtol=0
    )
    assert divergence(model, stock, held_out_ids()) < 0.01


@pytest.mark.slow
def test_interrupted_healing_resumes_to_the_same_weights(source, text_file, tmp_path, monkeypatch):
    options = ["--data", text_file, "--widths", "1,1,1,1,1,1", "--seq-len", 32, "--heal-tokens", 10240]
    commands.succeed("convert", source, tmp_path / "whole", *options)
    steps, real_step = [], healing.HealingTrainer.training_step

    def step(*args, **kwargs):
        steps.append(None)
        if len(steps) == 7:
            raise KeyboardInterrupt
        return real_step(*args, **kwargs)

    monkeypatch.setattr(healing.HealingTrainer, "training_step", step)
    assert commands.attempt("convert", source, tmp_path / "broken", *options).status == 130
    assert not (tmp_path / "broken").exists()
    unbroken_steps = json.loads(next(tmp_path.rglob("trainer_state.json")).read_text())["max_steps"]
    commands.succeed("convert", source, tmp_path / "broken", *options)
    assert len(steps) < unbroken_steps + 3
    assert sorted(path.name for path in tmp_path.iterdir()) == ["broken", "whole"]
    whole, broken = (AutoModelForCausalLM.from_pretrained(tmp_path / name).state_dict() for name in ("whole", "broken"))
    assert_close(broken, whole)


def test_the_lens_improves_every_exit_and_leaves_full_depth(source, text_file):
    stock, ids = tapered.convert(source, "uniform"), held_out_ids()
    model = tapered.convert(source, "uniform", exit_lens=True, data=text_file, **SMALL | {"samples": 128})
    assert torch.equal(model(ids).logits, stock(ids).logits)
    predictions = stock(ids).logits.flatten(0, 1).softmax(-1)
    for depth in range(1, tiny.LAYERS):
        # A lens is fitted to the full model's predictions, which the last early exit may beat on the labels.
        with_lens, without = (m(ids, exit_depth=depth).logits.flatten(0, 1) for m in (model, stock))
        assert cross_entropy(with_lens, predictions) < cross_entropy(without, predictions)


def test_data_for_a_model_with_no_name_asks_for_its_tokenizer(text_file):
    with pytest.raises(tapered.TaperedError, match="Give tokenizer"):
        tapered.convert(tiny.stock_model(), data=text_file)
