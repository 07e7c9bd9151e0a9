import copy
import warnings
from collections import Counter

import pytest
import tiny
import torch
from torch.testing import assert_close
from transformers import Trainer, TrainingArguments, default_data_collator

from tapered.modeling.telescopic_tapered import draw_depth
from tapered.training import TaperedTrainer, TelescopicTrainerMixin


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def two_passes(model, ids, depth):
    plain = copy.deepcopy(model)
    plain.config.depth_sampler = None
    loss = plain(ids, labels=ids, exit_depth=depth).loss + plain(ids, labels=ids).loss
    return loss, gradients(plain, loss)


def arguments(folder, **options):
    defaults = {"use_cpu": True, "report_to": "none", "save_strategy": "no", "optim": "sgd", "learning_rate": 0.1}
    return TrainingArguments(str(folder), **defaults | {"max_grad_norm": 0, "disable_tqdm": True} | options)


def ragged_rows(count=8):
    rows = torch.randint(3, tiny.VOCAB, (count, 12), generator=torch.Generator().manual_seed(2))
    return [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(12) > 2 + index, -100)}
        for index, row in enumerate(rows)
    ]


@pytest.mark.parametrize("depth", [1, 4, 6])
def test_one_pass_gives_the_gradients_of_two(family, ids, depth):
    model = tiny.tapered_model(family, depth_sampler=[depth], exit_lens=True).train()
    loss = model(ids, labels=ids).loss
    assert_close((loss, gradients(model, loss)), two_passes(model, ids, depth), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("reentrant", [True, False])
def test_gradient_checkpointing_changes_nothing(family, ids, reentrant):
    model = tiny.tapered_model(family, depth_sampler=[3]).train()
    _, expected = two_passes(model, ids, 3)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_close(gradients(model, model(ids, labels=ids).loss), expected, atol=1e-4, rtol=1e-3)


def test_bfloat16_autocast(ids):
    model = tiny.tapered_model(depth_sampler=[3]).train()
    _, expected = two_passes(model, ids, 3)
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(ids, labels=ids).loss
    for name, gradient in gradients(model, loss).items():
        assert (gradient - expected[name]).norm() < 0.1 * expected[name].norm(), name


def test_logits_and_the_eval_loss_are_plain(ids):
    model = tiny.tapered_model()
    outputs = model(ids, labels=ids)
    assert_close(outputs.loss, torch.nn.functional.cross_entropy(outputs.logits[:, :-1].mT, ids[:, 1:]))
    assert_close(model.train()(ids, labels=ids).logits, outputs.logits)


@pytest.mark.parametrize(
    ("sampler", "expected"),
    [("uniform", [0.25] * 4), ("log_uniform", [0, 0.5, 0.2925, 0.2075]), ([1, 3], [0.5, 0, 0.5, 0])],
)
def test_samplers_draw_their_distribution(sampler, expected):
    counts = Counter(draw_depth(sampler, 4) for _ in range(4000))
    assert [counts[depth] / 4000 for depth in range(1, 5)] == pytest.approx(expected, abs=0.025)


def test_accumulation_with_unequal_rows_matches_one_batch(family, tmp_path):
    start, results = tiny.tapered_model(family, depth_sampler=[2]), []
    for size, steps in ((8, 1), (2, 4)):
        model = copy.deepcopy(start)
        settings = arguments(tmp_path, max_steps=1, per_device_train_batch_size=size, gradient_accumulation_steps=steps)
        Trainer(model, settings, train_dataset=ragged_rows()).train()
        results.append(model.state_dict())
    assert_close(*results, atol=1e-5, rtol=1e-4)

    batch = default_data_collator(ragged_rows())
    expected = gradients(start.train(), start(**batch).loss)
    for name, parameter in start.named_parameters():
        assert_close(results[0][name], parameter - 0.1 * expected[name], atol=1e-5, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("step", [3, 4])  # inside an epoch, and at its end
def test_a_resumed_run_ends_with_the_same_weights(tmp_path, step):
    start = tiny.tapered_model()
    settings = arguments(tmp_path, max_steps=10, per_device_train_batch_size=2, save_strategy="steps", save_steps=step)
    whole, resumed = copy.deepcopy(start), copy.deepcopy(start)
    Trainer(whole, settings, train_dataset=ragged_rows()).train()
    Trainer(resumed, settings, train_dataset=ragged_rows()).train(str(tmp_path / f"checkpoint-{step}"))
    assert_close(resumed.state_dict(), whole.state_dict(), atol=0, rtol=0)


def test_a_trainer_with_its_own_loss_is_warned(tmp_path):
    with pytest.warns(UserWarning, match="telescopic term is dropped"):
        settings = arguments(tmp_path, max_steps=1, label_smoothing_factor=0.1)
        Trainer(tiny.tapered_model(), settings, train_dataset=ragged_rows()).train()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "depth_sampler")
        Trainer(tiny.tapered_model(), arguments(tmp_path, max_steps=1), train_dataset=ragged_rows()).train()


def test_our_optimiser_does_not_decay_dwa(tmp_path):
    model = tiny.tapered_model()
    trainer = TaperedTrainer(model, arguments(tmp_path, weight_decay=0.1, optim="adamw_torch"))
    trainer.create_optimizer()
    decay = {id(p): group["weight_decay"] for group in trainer.optimizer.param_groups for p in group["params"]}
    assert decay[id(model.model.dwa.offsets)] == 0 and decay[id(model.lm_head.weight)] == 0.1


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_the_two_terms_are_logged_apart(tmp_path, smoothing):
    model, batch = tiny.tapered_model(depth_sampler=[2]), default_data_collator(ragged_rows())
    full, early = (
        torch.nn.functional.cross_entropy(
            model(batch["input_ids"], exit_depth=depth).logits[:, :-1].mT,
            batch["labels"][:, 1:],
            label_smoothing=smoothing,
        ).item()
        for depth in (6, 2)
    )
    kind = type("TwoPass", (TelescopicTrainerMixin, Trainer), {}) if smoothing else TaperedTrainer
    split = (
        {"per_device_train_batch_size": 8}
        if smoothing
        else {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
    )
    settings = arguments(tmp_path, max_steps=1, logging_steps=1, label_smoothing_factor=smoothing, **split)
    (trainer := kind(model, settings, train_dataset=ragged_rows())).train()
    logged = trainer.state.log_history[0]
    assert [logged[name] for name in ("full_depth_loss", "exit_loss", "loss")] == pytest.approx(
        [full, early, full + early], abs=1e-4
    )
    assert abs(full - early) > 1e-3 and model.loss_terms[2] == 2

    model.config.depth_sampler = None
    (trainer := TaperedTrainer(model, settings, train_dataset=ragged_rows())).train()
    assert "exit_loss" not in trainer.state.log_history[0]
