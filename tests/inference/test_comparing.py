"""`eval` with a metric, another model, or a file for the answers."""

import json

import commands
import pytest
import tiny
from transformers import AutoModelForCausalLM

import tapered
from tapered.data.template_options import fixed_options
from tapered.inference.respondents import Asking, read_for, respondent


def scores(*arguments):
    return json.loads(commands.succeed("eval", *arguments, "--max-new-tokens", 6, "--json"))


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_each_rows_answer_is_that_of_generate_and_the_figures_follow_from_them(tuned, source, tmp_path):
    rows = tiny.requests(12, seed=3)
    rows[0]["completion"] = " nothing"
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    result = scores(source, "--data", data, "--against", tuned, "--answers-to", tmp_path / "answers.jsonl")
    written = lines(tmp_path / "answers.jsonl")
    for row, line in zip(rows[:4], written, strict=False):
        assert line["other_answer"] == tapered.generate(tuned, row["prompt"], raw=True, max_new_tokens=6).text
        assert (line["prompt"], line["expected"]) == (row["prompt"], row["completion"])
    assert result["other_score"] == scores(tuned, "--data", data, "--answers-only")["score"] == 11 / 12
    assert (result["score"], result["kept"], result["agreement"], result["changed_rows"]) == (0, 0, 0, 12)
    assert result["loss"] == pytest.approx(scores(source, "--data", data, "--answers-only")["loss"])


def test_prompts_alone_give_the_agreement(tuned, tmp_path):
    data = tiny.write_rows(tmp_path / "log.jsonl", [{"prompt": row["prompt"], "id": 7} for row in tiny.requests(20)])
    result = scores(tuned, "--data", data, "--against", tuned, "--samples", 10)
    assert (result["score"], result["agreement"], result["rows"], result["loss"]) == (1, 1, 10, None)
    assert "--against" in commands.refuse(tmp_path, "eval", tuned, "--data", data, "--metric", "exact")


def test_a_metric_gives_part_marks_where_exact_match_gives_none(tuned):
    rows = [row | {"completion": row["completion"] + "!"} for row in tiny.requests(12)]
    result = tapered.evaluate(tuned, rows, metric=lambda answer, expected: expected.startswith(answer) / 2)
    assert (result.score, result.exact_match) == (0.5, 0)
    assert 0.5 < tapered.evaluate(tuned, rows, metric="chrf").score < 1


def test_no_file_is_replaced_unasked(tuned, rows_file, tmp_path):
    (tmp_path / "mine.jsonl").write_text("mine")
    command = ["eval", tuned, "--data", rows_file, "--samples", 4, "--answers-to"]
    assert "--overwrite" in commands.refuse(tmp_path, *command, tmp_path / "mine.jsonl")
    assert "part of --data" in commands.refuse(tmp_path, *command, rows_file, "--overwrite")
    assert "folder" in commands.refuse(tmp_path, *command, tmp_path / "none/a.jsonl")
    commands.succeed(*command, tmp_path / "mine.jsonl", "--overwrite")
    assert [line["row"] for line in lines(tmp_path / "mine.jsonl")] == [1, 267, 533, 800]


def test_a_gguf_file_needs_its_server(rows_file, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "no file" in commands.refuse(tmp_path, "eval", tmp_path / "a.gguf", "--data", rows_file)
    (tmp_path / "a.gguf").write_text("")
    assert "not on PATH" in commands.refuse(tmp_path, "eval", tmp_path / "a.gguf", "--data", rows_file)


def test_an_answer_that_never_ends_is_wrong_and_a_stop_string_from_the_prompt_ends_one(source):
    model = AutoModelForCausalLM.from_pretrained(source)
    rows = [{"prompt": "The cat went to", "completion": " the"}]
    assert tapered.evaluate(model, rows, metric=lambda *_: 1, max_new_tokens=1).score == 0
    model.generation_config.stop_strings = ["to the"]
    assert tapered.evaluate(model, rows, metric="exact").score == 1


def test_both_models_reason_as_the_rows_do(source):
    model = AutoModelForCausalLM.from_pretrained(source)
    thinking = tiny.tokenizer()
    thinking.chat_template += "{% if add_generation_prompt and enable_thinking is not false %}<think>{% endif %}"
    asking = Asking(None, 4, None, False)
    ours, theirs = (respondent(model, asking, {"device": None}, thinking) for _ in range(2))
    chat = [{"role": "user", "content": "The cat"}, {"role": "assistant", "content": "milk"}]
    requests, _ = read_for(ours, theirs, tapered.Data.of([{"messages": chat}]))
    assert fixed_options(theirs.tokenizer) == {"enable_thinking": False} and ours.answers(requests) == theirs.answers(
        requests
    )
