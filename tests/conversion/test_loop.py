"""Each step of the loop, against the slow way to do it."""

import itertools

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, TrainingArguments

import tapered
from tapered.configuration.model_shape import Kind, ModelShape
from tapered.conversion.corpora.task import TASK_OBJECTIVE, Task
from tapered.conversion.corpora.text import Text, text_objective
from tapered.conversion.cutting import surgeon
from tapered.conversion.healing import soft_targets
from tapered.conversion.healing.learning import HealingTrainer, Teacher
from tapered.conversion.healing.steps import Steps
from tapered.conversion.loop import plan_rounds
from tapered.conversion.options import Options
from tapered.conversion.sizing.choosing import BlockOffer, LayerOffer, choose
from tapered.conversion.weighing.by_gradients import GradientWeighing
from tapered.conversion.weighing.streamed import StreamedWeighing
from tapered.data import read_task_rows
from tapered.devices import Compute
from tapered.surgery.blocks import blocks_of
from tapered.surgery.rebuilding import reshaped

pytestmark = pytest.mark.filterwarnings("ignore:.*calibration tokens are few", "ignore:The exit at depth")
CPU = Compute.pick("cpu", "float32")


def task_rows(count):
    return read_task_rows(tiny.requests(count), tiny.tokenizer(), tiny.stock_config(), None)


@pytest.mark.slow
@pytest.mark.parametrize("idle", [2, 4])
@pytest.mark.parametrize("kind", ["text", "answers", "cut"])
def test_the_layer_that_does_least_is_the_one_that_goes(kind, idle, text_file):
    stock = tiny.stock_model()
    for projection in (stock.model.layers[idle].self_attn.o_proj, stock.model.layers[idle].mlp.down_proj):
        projection.weight.data *= 0.01
    options = {
        "text": {"size": 0.88, "multiple_of": 64, "data": text_file, "samples": 8, "seq_len": 32},
        "answers": {"size": 0.88, "multiple_of": 64, "data": tiny.requests(64), "answers_only": True},
        "cut": {"size": 0.88, "cut": "layers", "data": text_file, "samples": 8, "seq_len": 32},
    }
    plan = tapered.convert(stock, tokenizer=tiny.tokenizer(), **options[kind]).conversion_report.plan
    assert plan.layers == [index for index in range(6) if index != idle]


def test_both_weighings_give_neurons_and_layers_in_nats(text_file):
    """For small changes, each estimate is near the divergence that making the change really causes."""
    model = tapered.convert(tiny.stock_model(initializer_range=0.05), "keep")
    for projection in (model.model.layers[3].self_attn.o_proj, model.model.layers[3].mlp.down_proj):
        projection.weight.data *= 0.2
    text = Text(Options(data=text_file, samples=64, seq_len=32), model.config, tiny.tokenizer(), CPU)
    windows, shape = text.windows()[0], ModelShape.of(model.config)

    def divergence(changed):
        ours, theirs = (each(windows).logits.log_softmax(-1) for each in (changed, model))
        return (theirs.exp() * (theirs - ours)).sum(-1).mean().item()

    for weighing in (StreamedWeighing(model, text, CPU, None, 0), GradientWeighing(model, text, CPU, 0, 0)):
        skipped = divergence(reshaped(model, shape.keeping([0, 1, 2, 4, 5])))
        assert 0.5 < weighing.layer_harms()[3] / skipped < 2
        estimate = weighing.block_harms([Kind.MLP])[2][Kind.MLP][:19].sum()
        assert 0.4 < estimate / divergence(weighing.cut(shape.with_counts(Kind.MLP, [64, 64, 45, 64, 64, 64]))) < 2.5


def test_groups_of_heads_go_in_the_order_of_their_least_squares_error():
    model = tapered.convert(tiny.stock_model(num_key_value_heads=4), "keep")
    groups = blocks_of(model)[0][Kind.ATTENTION].parts[0]
    activations = (torch.randn(400, 32) @ torch.randn(32, 32)).double()
    outgoing = groups.outgoing().double()
    order, costs = surgeon.rank_units(torch.linalg.inv(activations.T @ activations), outgoing, groups)

    def error(gone):
        kept = activations[:, [column for column in range(32) if column // 8 not in gone]]
        wanted = activations @ outgoing.T
        return (kept @ torch.linalg.lstsq(kept, wanted).solution - wanted).square().sum().item()

    gone = []
    for unit, total in zip(order.tolist()[:3], costs.cumsum(0), strict=False):
        assert unit == min(set(range(4)) - set(gone), key=lambda other: error([*gone, other]))
        gone.append(unit)
        assert total.item() == pytest.approx(error(gone), rel=1e-6)


@given(st.lists(st.lists(st.floats(0.01, 9), min_size=2, max_size=5), min_size=1, max_size=3), st.integers(1, 6))
def test_the_choice_of_like_units_is_the_best_of_all(harms, excess):
    harms = [sorted(each) for each in harms]
    excess = min(excess, sum(len(each) - 1 for each in harms))
    blocks = [BlockOffer(torch.tensor(each, dtype=torch.float64)) for each in harms]
    choose([LayerOffer({Kind.MLP: block}) for block in blocks], excess)
    ways = [way for way in itertools.product(*(range(len(each)) for each in harms)) if sum(way) == excess]
    least = min(sum(sum(each[:count]) for each, count in zip(harms, way, strict=True)) for way in ways)
    assert sum(block.harm_so_far for block in blocks) == pytest.approx(least)


@pytest.mark.parametrize(("block_time", "counts"), [(0, [2, 2]), (100, [4, 0])])
def test_a_thin_block_is_emptied_for_the_time_that_it_takes(block_time, counts):
    wide = BlockOffer(torch.tensor([1.0, 1, 9, 9]), price=10)
    thin = BlockOffer(torch.tensor([2.0, 2]), price=10, fixed_price=0)
    choose([LayerOffer({Kind.MLP: wide}), LayerOffer({Kind.ATTENTION: thin})], 20, block_time)
    assert [wide.count, thin.count] == counts


@given(st.integers(1, 5000), st.floats(0.001, 1))
def test_the_rounds_take_every_step_once_and_half_after_the_last_cut(steps, share):
    rounds = plan_rounds(steps, share)
    assert [step for each in rounds for step in each.steps] == list(range(steps))
    assert rounds[-1].progress == 1 and 2 * len(rounds[-1].steps) >= steps


def test_steps_are_planned_lazily_and_each_pass_has_every_row():
    rows = task_rows(300)
    steps = Steps(rows, tokens=10**12, seed=0)
    assert steps.count * steps.size * rows.lengths.mean() == pytest.approx(10**12)
    first = 10**6 * len(steps.batches)
    seen = [steps.row(first + step, place) for step in range(len(steps.batches)) for place in range(steps.size)]
    assert {tuple(row["input_ids"].tolist()) for row in seen} == {tuple(row["input_ids"].tolist()) for row in rows}


def healing_loss(student, teacher, sources, objective, batch, folder, room=10**6):
    trainer = HealingTrainer(student, TrainingArguments(str(folder), use_cpu=True))
    trainer.objective, trainer.sources = objective, sources
    trainer.teacher = Teacher(teacher, objective, room)
    losses = [trainer.compute_loss(student, batch | {"is_new": torch.tensor([False])}) for _ in range(2)]
    assert torch.equal(*losses)  # the second time from the teacher's memory
    return losses[0]


@pytest.mark.parametrize("sources", [[0, 1, 2, 3, 4, 5], [0, 3, 5]])
def test_a_tasks_loss_is_the_formula_written_out_for_each_row(sources, tmp_path):
    teacher, whole = (tiny.tapered_model(dwa="none", depth_sampler=None) for _ in range(2))
    student, rows = reshaped(whole, ModelShape.of(whole.config).keeping(sources)), task_rows(5)
    # The teacher's depths 1 to 6, each beside the student's after the last layer that it has of those.
    depths = [1, 2, 3, 4, 5, 6] if len(sources) == 6 else [1, 1, 1, 2, 2, 3]
    nats, answers, errors = 0, 0, []
    for row in (rows[index] for index in range(5)):
        ours, theirs = (
            m(row["input_ids"][None], labels=row["labels"][None], output_hidden_states=True) for m in (student, teacher)
        )
        count = (row["labels"] >= 0).sum()
        nats, answers = nats + ours.loss * count, answers + count
        ours = torch.cat([ours.hidden_states[depth] for depth in depths])[:, :-1]
        theirs = torch.cat(theirs.hidden_states[1:])[:, :-1]
        errors.append(((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).square().flatten())
    expected = nats / answers + 16 * torch.cat(errors).mean()
    loss = healing_loss(student, teacher, sources, TASK_OBJECTIVE, rows.batch(range(5)), tmp_path)
    assert_close(loss, expected, atol=0, rtol=1e-3)


@pytest.mark.parametrize("sampler", [None, [2]])
def test_a_texts_loss_and_its_gradient_are_the_formula_written_out(sampler, ids, tmp_path, monkeypatch):
    monkeypatch.setattr(soft_targets, "_CHUNK_LOGITS", 5 * tiny.VOCAB)
    teacher, student = (tiny.tapered_model(depth_sampler=sampler) for _ in range(2))
    ours, theirs = (model(ids[:, :-1], output_hidden_states=True) for model in (student, teacher))
    label_shares = torch.tensor([0.25, 0])[:, None, None]  # the source wrote the second row
    targets = (1 - label_shares) * theirs.logits.softmax(-1) + label_shares * torch.eye(tiny.VOCAB)[ids[:, 1:]]
    exits = [student(ids[:, :-1], exit_depth=depth).logits for depth in (6, *(sampler or ()))]
    expected = sum(cross_entropy(logits.flatten(0, 1), targets.flatten(0, 1)) for logits in exits)
    our_states, their_states = (torch.stack(outputs.hidden_states[1:]) for outputs in (ours, theirs))
    errors = ((our_states - their_states).norm(dim=-1) / their_states.norm(dim=-1)).square()
    objective = text_objective(0.25)
    expected = expected + objective.state_weight * errors.mean()

    batch = {"input_ids": ids, "labels": ids, "is_written": torch.tensor([False, True])}
    loss = healing_loss(student, teacher, range(6), objective, batch, tmp_path, room=0)
    assert_close(loss, expected)
    weight = student.model.layers[-1].mlp.down_proj.weight
    assert_close(*(torch.autograd.grad(each, weight) for each in (loss, expected)))


def test_a_heads_twin_goes_first_and_costs_nothing(tuned, rows_file):
    """Two groups that compute the same are the cheapest to merge, and the refit makes that all but exact."""
    stock = AutoModelForCausalLM.from_pretrained(tuned)
    attention = stock.model.layers[1].self_attn
    for projection in (attention.q_proj, attention.k_proj, attention.v_proj):
        projection.weight.data = projection.weight.data.chunk(2)[0].repeat(2, 1)
    model = tapered.convert(stock, "keep", kv_heads=[2, 1, 2, 2, 2, 2], data=rows_file, answers_only=True)
    task = Task(Options(data=rows_file, answers_only=True), model.config, tiny.tokenizer(), CPU)
    ids = task.held_out[0]["input_ids"][None, :-1]
    assert model.num_parameters() < stock.num_parameters()
    assert_close(model(ids).logits, stock(ids).logits, atol=0.05, rtol=0)
