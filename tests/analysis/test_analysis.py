import copy
import json
import math
import shlex
import shutil
from dataclasses import asdict

import commands
import numpy as np
import pytest
import tiny
import torch
from torch.testing import assert_close
from transformers import Trainer, TrainerCallback, TrainingArguments

import tapered
from tapered import TaperedError, analysis
from tapered.analysis import Example, predictive_information, profile
from tapered.analysis.plots import describe_ridge
from tapered.cli.parser import parse


def examples(count=12):
    rows = torch.randint(3, tiny.VOCAB, (count, 12), generator=torch.Generator().manual_seed(3)).tolist()
    return [Example(row[: 4 + index % 5], row[9 : 10 + index % 3], [1, 2]) for index, row in enumerate(rows)]


def slow_information(z, y):
    def kernel(rows):
        units = [row / np.linalg.norm(row) for row in rows.double().numpy()]
        return np.array([[np.exp(-np.sum((a - b) ** 2) / 2) for b in units] for a in units])

    def entropy(matrix):
        return -sum(value * np.log(value) for value in np.linalg.eigvalsh(matrix / np.trace(matrix)) if value > 0)

    return entropy(kernel(z)) + entropy(kernel(y)) - entropy(kernel(z) * kernel(y))


def test_the_estimate_is_the_formula():
    z, y = torch.randn(30, 8) * 50, torch.randn(30, 5)
    assert predictive_information(z, y) == pytest.approx(slow_information(z, y), abs=1e-9)


def test_cases_with_a_known_answer():
    assert predictive_information(torch.randn(20, 4), torch.ones(20, 4)) == pytest.approx(0, abs=1e-9)

    def entropy(similarity):  # of two points, whose eigenvalues are (1 + s) / 2 and (1 - s) / 2
        return -sum(p * math.log(p) for p in ((1 + similarity) / 2, (1 - similarity) / 2))

    expected = 2 * entropy(math.exp(-1)) - entropy(math.exp(-2))
    assert predictive_information(torch.eye(2), torch.eye(2)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("z", "y", "cause"),
    [
        (torch.zeros(2001, 1), torch.zeros(2001, 1), "2 to 2000"),
        (torch.zeros(5, 1), torch.zeros(4, 1), "shapes"),
        (torch.full((5, 1), torch.nan), torch.zeros(5, 1), "NaN"),
    ],
)
def test_bad_tensors_are_refused(z, y, cause):
    with pytest.raises(TaperedError, match=cause):
        predictive_information(z, y)


def test_a_planted_ridge_is_found_and_noise_has_none():
    y, states = torch.randn(60, 8), torch.randn(5, 60, 8)
    assert sum(profile(torch.randn(5, 30, 8), torch.randn(30, 8)).ridge is not None for _ in range(20)) <= 2
    assert profile(states, torch.ones(60, 8)).ridge is None
    states[2] += 3 * y
    found = profile(states, y)
    assert found.ridge == 3 and found.ridge_interval == (3, 3)
    assert found.shuffled[2] < found.low[2] < found.information[2] < found.high[2]
    assert f"shuffled targets give {found.shuffled[2]:.2f}" in describe_ridge(asdict(found))
    assert "the last" not in describe_ridge(asdict(found))
    assert "depth 3, the last" in describe_ridge(asdict(profile(states[:3], y)))


@pytest.mark.slow
@pytest.mark.parametrize("make", [tiny.stock_model, tiny.tapered_model])
def test_measures_ignore_batching_and_leave_the_model_alone(family, make):
    model = make(family).train()
    before, implementation = copy.deepcopy(model.state_dict()), model.config._attn_implementation

    def measure(size):
        states = analysis.collect_states(model, examples(), size)
        return [
            asdict(analysis.exit_scores(model, states)),
            analysis.information_profile(model, states).information,
            analysis.novelty(model, examples(), size),
            analysis.mlp_slack(model, examples(4), size),
            analysis.fit_residual_scales(model, examples(4), 2, size).scales,
            analysis.decoding_profile(model, examples(8), 2, batch_size=size)[1].information,
        ]

    assert_close(measure(1), measure(5), atol=2e-3, rtol=1e-3)
    assert len(analysis.signal_attention(model, examples(2))) == tiny.LAYERS
    assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert all(m.training and not m._forward_pre_hooks for m in model.modules())
    assert model.config._attn_implementation == implementation
    assert all(parameter.grad is None and parameter.requires_grad for parameter in model.parameters())


def test_states_are_read_before_the_norm_at_their_true_scale(family):
    model, example = tiny.tapered_model(family), Example([5, 6, 7], [8])
    last = analysis.collect_states(model, [example]).raw[-1]
    assert_close(model.exit_logits(last, tiny.LAYERS), model(torch.tensor([example.prompt])).logits[:, -1])


def test_measures_match_the_models_own_outputs():
    model, group = tiny.tapered_model(exit_lens=True, attn_implementation="eager"), examples()
    group = [Example(example.prompt, example.answer[:1], example.signal) for example in group]
    options = {"output_hidden_states": True, "output_attentions": True}
    outputs = [model(torch.tensor([example.prompt]), **options) for example in group]
    targets = torch.tensor([example.answer[0] for example in group])
    z = torch.stack([torch.stack(output.hidden_states)[:, 0, -1] for output in outputs], dim=1)
    y, states = model.get_input_embeddings()(targets), analysis.collect_states(model, group)

    found = analysis.information_profile(model, states, "paper").information
    assert found == pytest.approx([predictive_information(state, y) for state in z[1:]], abs=1e-5)
    gain = analysis.incremental_gain(model, states).information[2]
    assert gain == pytest.approx(predictive_information(z[3] - z[2], y), abs=1e-5)
    logits = torch.cat([model(torch.tensor([example.prompt]), exit_depth=2).logits[:, -1] for example in group])
    loss = torch.nn.functional.cross_entropy(logits, targets).item()
    assert analysis.exit_scores(model, states).loss[1] == pytest.approx(loss, abs=1e-4)
    mass = np.mean([output.attentions[3][0, :, -1, 1:3].sum(-1).mean().item() for output in outputs])
    assert analysis.signal_attention(model, group)[3] == pytest.approx(mass, abs=1e-5)


def test_ablations_find_a_useless_mlp_and_a_harmful_layer(source, text_file):
    model = tiny.AutoModelForCausalLM.from_pretrained(source)
    group = analysis.read_examples(text_file, tiny.tokenizer(), model.config, 32)
    model.model.layers[2].mlp.down_proj.weight.data.zero_()
    assert analysis.mlp_slack(model, group)[2] == 0
    hidden = model(torch.tensor([group[0].prompt]), output_hidden_states=True).hidden_states
    expected = torch.cosine_similarity(hidden[2] - hidden[1], hidden[1], dim=-1).mean().item()
    assert analysis.novelty(model, [Example(group[0].prompt, [5])])["block"][1] == pytest.approx(expected, abs=1e-5)
    model.model.layers[4].mlp.down_proj.weight.data.normal_(std=2)
    fit = analysis.fit_residual_scales(model, group, steps=30)
    assert fit.scales[4] == min(fit.scales) < 0.8 and fit.loss_after < fit.loss_before


def test_the_probe_is_scored_on_held_out_examples():
    targets, raw = torch.randint(4, (200,)), torch.randn(3, 200, 150)
    raw[2, :, :4] += 20 * torch.nn.functional.one_hot(targets)
    accuracy, majority = analysis.probe_accuracy(analysis.States(raw, targets, torch.arange(200), torch.zeros(200)))
    assert accuracy[0] < 0.4 and accuracy[1] > 0.8 and majority < 0.4


def test_rows_become_prompts_answers_and_marks(tmp_path):
    (tmp_path / "rows.csv").write_text("Prompt;Answer;signal\n" + "The cat went to the;barn;[[4, 7]]\n" * 9)
    tokenizer = tiny.tokenizer()
    example = analysis.read_examples(tmp_path / "rows.csv", tokenizer, tiny.stock_config())[0]
    assert (tokenizer.decode(example.prompt), tokenizer.decode(example.answer)) == ("The cat went to the", " barn")
    assert tokenizer.decode([example.prompt[index] for index in example.signal]) == " cat"


def test_the_callback_reaches_trackers_and_changes_no_weight(ids, tmp_path):
    class Tracker(TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            seen.extend((state.global_step, name) for name in logs)

    start, seen, results = tiny.tapered_model(), [], []
    settings = TrainingArguments(str(tmp_path), max_steps=4, logging_steps=2, use_cpu=True, report_to="none")
    for is_watched in (False, True):
        rows = [{"input_ids": row, "labels": row} for row in ids]
        trainer = Trainer(copy.deepcopy(start), settings, train_dataset=rows, callbacks=[Tracker()] * is_watched)
        if is_watched:
            trainer.add_callback(analysis.InformationCallback(trainer, examples(), every=2))
        trainer.train()
        results.append(trainer.model.state_dict())
    assert [step for step, name in seen if name == "information/depth_6"] == [0, 2, 4] and (2, "loss") in seen
    assert_close(*results, atol=0, rtol=0)


@pytest.mark.slow
def test_the_command_writes_a_report_in_which_names_stay_text(source, text_file, tmp_path):
    name = shutil.copytree(source, tmp_path / "<b onclick=x>$a_{ 'b")
    (tmp_path / "other.txt").write_text(tiny.story(200)[::-1])
    options = ["--data", text_file, "--ood-data", tmp_path / "other.txt", "--samples", 24]
    commands.succeed("analyze", name, tmp_path / "out", *options)
    results = json.loads((tmp_path / "out" / "results.json").read_text())
    assert [len(results[key]) for key in ("information", "shuffled_information", "exit_loss")] == [6, 6, 6]
    assert results["ood"]["exit_loss"][-1] > results["exit_loss"][-1]
    page = (tmp_path / "out" / "report.html").read_text()
    assert "<b onclick" not in page and "&lt;b onclick" in page and "http" not in page and page.count("<img") >= 9
    for command in filter(None, (advice["command"] for advice in results["advice"])):
        assert parse(shlex.split(command)[1:])["name"] == str(name)


@pytest.mark.slow
def test_on_a_tasks_rows_the_advised_exit_keeps_the_answers(tuned, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", tiny.requests(40, seed=1))
    options = ["--data", rows, "--answers-only", "--samples", 40, "--tolerance", 99]
    printed = commands.succeed("analyze", tuned, tmp_path / "report", *options)
    matches = [tapered.evaluate(tuned, rows, answers_only=True, depth=depth).exact_match for depth in range(1, 7)]
    assert json.loads((tmp_path / "report/results.json").read_text())["exact_match"] == pytest.approx(matches)
    depth = next(depth for depth, match in enumerate(matches, 1) if match >= 0.97 * matches[-1])
    assert depth > 1 and (f"Depth {depth} of 6" if depth < 6 else "keep all 6 layers") in printed
