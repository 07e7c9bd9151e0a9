"""What makes the benchmarks' comparisons fair: the same rows for a control, and one measure across vocabularies."""

import json
import math

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tapered
from benchmarks.controls import shape_of
from benchmarks.general import bits_per_byte
from benchmarks.healing_rows import write_healing_rows
from benchmarks.layer_tuning import tune_layers
from benchmarks.measuring import processor_minutes, read_runs, record_new_runs
from benchmarks.stand_ins import write_stand_in
from tapered.checkpoint.output import work_folder


@pytest.fixture
def checkpoint(tmp_path):
    """A model to which every token is as likely as any other."""
    model = tiny.stock_model(tie_word_embeddings=False)
    model.lm_head.weight.data.zero_()
    model.save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize("is_varied", [False, True])
def test_a_control_gets_every_row_and_as_many_tokens_as_a_healing(is_varied, checkpoint, tmp_path):
    rows = [{"prompt": f"Call {number} now\n", "completion": f'Dial(to="{number}")'} for number in range(100, 132)]
    rows = [row | {"prompt": "Please " * (index % 2) + row["prompt"]} for index, row in enumerate(rows)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    write_healing_rows(checkpoint, tmp_path / "rows.jsonl", tmp_path / "out.jsonl", 8000, is_varied)

    written = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    tokens = sum(len(tiny.tokenizer()(row["prompt"] + row["completion"]).input_ids) + 1 for row in written)
    assert 8000 <= tokens < 9100 and all(row in written for row in rows)
    assert any(row not in rows for row in written) == is_varied


def test_bits_per_byte_leave_out_the_first_token_and_count_bytes(checkpoint):
    tokenizer = tiny.tokenizer()
    given, scored = tokenizer(["T", "he naïve cat went to the barn"]).input_ids
    expected = len(scored) * math.log2(tiny.VOCAB) / 30  # 29 letters, of which one takes two bytes
    assert bits_per_byte(checkpoint, checkpoint, torch.tensor([given + scored])) == pytest.approx(expected, rel=1e-5)


def test_a_recorded_run_is_not_repeated_and_a_resumed_one_has_no_time(tmp_path):
    made = []

    def run(name):
        return {"name": name, "minutes": processor_minutes(lambda: made.append(name), tmp_path / name)}

    work_folder(tmp_path / "killed").mkdir()
    record_new_runs(tmp_path / "runs.jsonl", ["whole"], run)
    record_new_runs(tmp_path / "runs.jsonl", ["whole", "killed"], run)
    assert made == ["whole", "killed"]
    assert [each["minutes"] for each in read_runs(tmp_path / "runs.jsonl")] == [0, None]


def test_tuning_the_layers_learns_the_answers_and_leaves_the_embeddings(source, rows_file, tmp_path):
    tune_layers(source, tmp_path / "out", [rows_file], learning_rate=3e-3, max_steps=10, save_strategy="no")
    before, after = (AutoModelForCausalLM.from_pretrained(path) for path in (source, tmp_path / "out"))
    assert torch.equal(after.get_input_embeddings().weight, before.get_input_embeddings().weight)
    assert torch.equal(after.get_output_embeddings().weight, before.get_output_embeddings().weight)
    losses = [
        tapered.evaluate(path, rows_file, answers_only=True, samples=16).loss for path in (source, tmp_path / "out")
    ]
    assert losses[1] < losses[0]


@pytest.mark.parametrize(("size", "cut"), [(0.6, "all"), (0.3, "mlp,attention,layers,vocabulary,hidden")])
def test_a_stand_in_has_the_tensors_and_the_token_count_of_the_real_result(size, cut, rows_file, tmp_path):
    tiny.stock_model(hidden_size=64).save_pretrained(tmp_path / "stock")
    tiny.tokenizer().save_pretrained(tmp_path / "stock")
    tapered.convert_checkpoint(
        tmp_path / "stock", tmp_path / "real", size=size, cut=cut, data=rows_file, answers_only=True, samples=8
    )
    run = shape_of(AutoModelForCausalLM.from_pretrained(tmp_path / "real"))
    write_stand_in(tmp_path / "stock", run, rows_file, tmp_path / "stand-in")

    def sizes(folder):
        tensors = AutoModelForCausalLM.from_pretrained(folder).state_dict()
        return {name: tensor.shape for name, tensor in tensors.items()}, len(AutoTokenizer.from_pretrained(folder))

    assert sizes(tmp_path / "stand-in") == sizes(tmp_path / "real")
