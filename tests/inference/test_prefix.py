"""A start that all rows share is read once, and nothing else changes."""

import pytest
import tiny
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, TrainingArguments

import tapered
from tapered.conversion import Options
from tapered.conversion.corpora.task import TASK_OBJECTIVE, Task
from tapered.conversion.healing.learning import HealingTrainer
from tapered.conversion.healing.steps import Steps
from tapered.conversion.healing.teacher import Teacher
from tapered.conversion.states import run_with_states
from tapered.conversion.weighing.by_gradients import GradientWeighing
from tapered.data import read_task_rows
from tapered.data.encoding import RowEncoder
from tapered.data.requests import read_requests
from tapered.devices import CPU, Compute
from tapered.inference.answering import Answerer
from tapered.inference.prefix import Prefix, can_share, shared_prefix

RECURRENT = {"rwkv", "jamba", "qwen3_5_text"}
INSTRUCTION = tiny.story(4)


def instructed(count):
    return [row | {"prompt": INSTRUCTION + row["prompt"]} for row in tiny.requests(count)]


@pytest.mark.parametrize("longest_short_row", [30, 29], ids=["short rows", "long rows"])
def test_the_states_are_those_of_the_whole_rows(family, longest_short_row, monkeypatch):
    monkeypatch.setattr("tapered.inference.prefix._LONGEST_SHORT_ROW", longest_short_row)
    model = tiny.tapered_model(family)
    assert can_share(model.config, 100) == (family not in RECURRENT)
    if family in RECURRENT:
        return
    start, rows = torch.randint(3, tiny.VOCAB, (24,)), torch.randint(3, tiny.VOCAB, (4, 30))
    whole = run_with_states(model, torch.cat([start.expand(4, -1), rows], dim=1), [2, 6])
    prefix = Prefix(model, start.tolist(), CPU)
    for _ in range(2):  # using it leaves it as it was
        assert_close(
            run_with_states(model, rows, [2, 6], prefix), [state[:, 24:] for state in whole], atol=1e-4, rtol=1e-4
        )
    assert_close(run_with_states(model, torch.cat([start.expand(4, -1), rows], dim=1), [2, 6]), whole)


def test_a_rope_that_depends_on_the_length_is_not_shared_past_it():
    config = tapered.taper(tiny.stock_config("phi3", **tiny.LONGROPE), "keep")
    assert can_share(config, 32) and not can_share(config, 33)


@pytest.mark.parametrize("shape", [None, tiny.BLOCKS["shape"]], ids=["whole blocks", "some gone"])
@pytest.mark.parametrize("kept_scores", [0, 10**9], ids=["computed again", "kept"])
def test_healing_has_the_gradients_of_the_whole_rows(shape, kept_scores, tmp_path, monkeypatch):
    monkeypatch.setattr("tapered.inference.prefix_attention._MOST_KEPT_SCORES", kept_scores)
    teacher, student = tiny.tapered_model(depth_sampler=None), tiny.tapered_model(depth_sampler=None, shape=shape)
    rows = read_task_rows(instructed(8), tiny.tokenizer(), student.config, None)
    start = shared_prefix(rows, student.config)
    whole, own = rows.batch(range(8)), rows.without_first(len(start)).batch(range(8))
    assert len(start) > 40

    ours, theirs = (model(**whole, output_hidden_states=True) for model in (student, teacher))
    found, wanted = (torch.stack(each.hidden_states[1:])[:, :, len(start) : -1] for each in (ours, theirs))
    is_real = torch.arange(found.shape[2]) < torch.tensor(rows.lengths - len(start) - 1)[:, None]
    errors = ((found - wanted).norm(dim=-1) / wanted.norm(dim=-1)).square()[:, is_real]
    expected = torch.autograd.grad(ours.loss + 16 * errors.mean(), student.parameters())

    trainer = HealingTrainer(student, TrainingArguments(str(tmp_path), use_cpu=True))
    trainer.objective, trainer.sources, trainer.prefix_tokens = TASK_OBJECTIVE, range(6), start
    trainer.teacher = Teacher(teacher, TASK_OBJECTIVE, prefix=start)
    trainer.teacher.dtype = torch.float32
    loss = trainer.compute_loss(student, own | {"is_new": torch.tensor([False])})
    assert_close(torch.autograd.grad(loss, student.parameters()), expected, atol=1e-3, rtol=1e-3)


def test_it_uses_up_no_healing_and_is_still_weighed(tuned):
    model = AutoModelForCausalLM.from_pretrained(tuned)
    plain, long = (
        Task(Options(data=rows, answers_only=True, samples=32), model.config, tiny.tokenizer(), Compute(CPU))
        for rows in (tiny.requests(200), instructed(200))
    )
    rows_seen = [(steps := Steps(task.training, 20_000, seed=0)).count * steps.size for task in (plain, long)]
    assert not plain.prefix and rows_seen[1] >= rows_seen[0]

    weighing = GradientWeighing(model, long, Compute(CPU), draw=0, seed=0)
    batch = long.calibration_batches(0)[0]
    first, last = weighing._tap([layer.mlp.down_proj for layer in weighing._working.model.layers[::5]], batch)
    assert first.gradient[: len(long.prefix)].norm(dim=-1).min() > 0
    assert not last.gradient[: len(long.prefix)].any() and last.gradient[len(long.prefix) :].any()


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "rwkv", "qwen3_5_text"])  # each kind of cache
@pytest.mark.parametrize(("start", "penalty"), [("", 1.0), (INSTRUCTION, 1.0), (INSTRUCTION, 1.3)], ids=range(3))
def test_batched_answers_are_those_of_generate_on_each_row(family, start, penalty):
    model, tokenizer = tiny.tapered_model(family), tiny.tokenizer()
    model.generation_config.update(repetition_penalty=penalty, eos_token_id=list(range(2, tiny.VOCAB, 5)))
    rows = [{"prompt": start + row["prompt"]} for row in tiny.requests(12)]
    requests, _ = read_requests(tapered.Data.of(rows), tokenizer, model.config, 128)
    answers = Answerer(model, RowEncoder(tokenizer, 128), new_tokens=10).answer_rows(requests)
    for row, answer in zip(rows, answers, strict=True):
        ids = tokenizer(row["prompt"], return_tensors="pt").input_ids
        written = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=10)[
            0, ids.shape[1] :
        ].tolist()
        has_ended = written[-1] in model.generation_config.eos_token_id
        assert answer.texts == [tokenizer.decode(written[:-1] if has_ended else written)]
        assert (answer.written[0].end is not None) == has_ended
