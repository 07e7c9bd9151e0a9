import json
import math
import shutil

import commands
import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import tapered


def test_exact_match_and_bits_per_byte_are_those_of_each_row_alone(tuned, tmp_path):
    rows = tiny.requests(40, seed=1)
    for row in rows[::4]:
        row["completion"] = " cat" if len(row["prompt"]) % 2 else row["completion"] + " and"
    model, tokenizer = AutoModelForCausalLM.from_pretrained(tuned), AutoTokenizer.from_pretrained(tuned)
    right, nats = [], 0.0
    for row in rows:
        prompt, answer = tokenizer(row["prompt"]).input_ids, tokenizer(row["completion"] + "</s>").input_ids
        written = model.generate(torch.tensor([prompt]), max_new_tokens=9, repetition_penalty=1.0)[0, len(prompt) :]
        right.append(tokenizer.decode(written) == row["completion"] + "</s>")
        labels = torch.tensor([[-100] * len(prompt) + answer])
        nats += model(torch.tensor([prompt + answer]), labels=labels).loss.item() * len(answer)

    data = tiny.write_rows(tmp_path / "test.jsonl", rows)
    scores, share = (
        json.loads(commands.succeed("eval", tuned, "--data", data, "--answers-only", "--json")),
        sum(right) / 40,
    )
    assert 0.4 < scores["exact_match"] == share <= 0.75 and scores["rows"] == 40
    assert scores["exact_match_error"] == pytest.approx(math.sqrt(share * (1 - share) / 40))
    size = sum(len(row["completion"]) for row in rows)
    assert scores["bits_per_byte"] == pytest.approx(nats / math.log(2) / size, rel=1e-4)


@pytest.mark.parametrize(("spelling", "matches"), [(" |t|h|e", 1), (" |t|h", 0), (" |t|h|e|y", 0), (" the", 1)])
def test_the_same_text_in_other_tokens_matches(spelling, matches, tmp_path):
    """With its layers silenced, the model is a table from each token to the next."""
    tokenizer, model = tiny.tokenizer(), tiny.stock_model(tie_word_embeddings=False)
    chain = [tokenizer(piece).input_ids[0] for piece in f"?|{spelling}|</s>".split("|")]
    with torch.no_grad():
        for parameter in (*model.model.layers.parameters(), model.lm_head.weight):
            parameter.zero_()
        model.model.embed_tokens.weight[chain] = model.lm_head.weight.new_ones(32).diag()[: len(chain)]
        model.lm_head.weight[chain[1:]] = model.model.embed_tokens.weight[chain[:-1]]
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    data = tapered.Data([[{"prompt": "?", "completion": " the"}]])
    assert tapered.evaluate(tmp_path, data, answers_only=True).exact_match == matches


def test_bits_per_byte_of_running_text(source, tmp_path):
    (path := tmp_path / "text.txt").write_text(text := tiny.story(3) + "é", encoding="utf-8")
    scores = tapered.evaluate(source, path)
    assert scores.exact_match is None
    assert scores.bits_per_byte == pytest.approx(scores.loss * scores.tokens / math.log(2) / len(text[3:].encode()))


def test_training_on_answers_has_the_stock_loss_of_each_row_alone(source, tmp_path):
    rows, options = tiny.requests(6), {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2}
    data = tapered.Data([rows])
    report = tapered.train(source, tmp_path / "out", data, answers_only=True, max_steps=1, dtype="float32", **options)
    assert report.training_loss == pytest.approx(tapered.evaluate(source, data, answers_only=True).loss, rel=1e-4)


def test_a_tuned_model_stops_at_its_templates_end_token(source, tmp_path):
    shutil.copytree(source, tmp_path / "base")
    (tmp_path / "base/chat_template.jinja").write_text(tiny.CHAT_TEMPLATE.replace("\n", "<pad>\n"))
    chat = [{"role": "user", "content": "cat"}, {"role": "assistant", "content": "milk"}]
    data = tapered.Data([[{"messages": chat}]])
    with pytest.warns(UserWarning, match="end with token 0"):
        tapered.evaluate(tmp_path / "base", data, answers_only=True)
    tapered.train(tmp_path / "base", tmp_path / "tuned", data, answers_only=True, max_steps=1)
    assert GenerationConfig.from_pretrained(tmp_path / "tuned").eos_token_id == [2, 0]


def test_an_answer_that_ends_on_a_stop_string_is_right_in_any_batch(tuned):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(tuned), tiny.tokenizer()
    model.generation_config.stop_strings = ["milk"]
    rows = [row for row in tiny.requests(32) if row["completion"] == " milk"]
    for count in (1, len(rows)):
        assert tapered.evaluate(model, rows[:count], tokenizer=tokenizer, answers_only=True).exact_match == 1
