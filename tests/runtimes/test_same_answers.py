"""`eval`, `generate`, the card's example and llama-server give a model the same prompt, and get the same answers."""

import json
import re
import shutil

import commands
import gguf
import pytest
import tiny
import torch
from tokenizers import AddedToken, Regex, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer

import tapered
from tapered.data.template_options import with_options

pytestmark = pytest.mark.filterwarnings("ignore:.*positions leave room")
needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-server"), reason="llama.cpp is not on PATH")
TURNS = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
ASKING = "{% if add_generation_prompt %}<|assistant|>{% endif %}"
ROLES = ["<|system|>", "<|user|>", "<|assistant|>", "<|end|>"]
SYSTEM = 'Name the food. ``` "Be brief"'


def for_chat(tokenizer, opening="{{ bos_token }}", **flags):
    tokenizer.add_tokens(
        [AddedToken(role, special=True, normalized=False, **flags) for role in ROLES], special_tokens=True
    )
    tokenizer.chat_template = opening + TURNS + ASKING
    return tokenizer


def with_end_token():
    tokenizer = tiny.tokenizer()
    tokenizer.add_bos_token = tokenizer.add_eos_token = True
    return tokenizer


def like_phi3():
    tokenizer = for_chat(tiny.sentencepiece_tokenizer(scheme="always"), rstrip=True)
    tokenizer.add_tokens(["<|endoftext|>"], special_tokens=True)
    tokenizer.chat_template = tokenizer.chat_template.replace("|>{{ m.content", "|>\n{{ m.content")
    return tokenizer


# Each gives a tokenizer, and whether its rows are chats.
TOKENIZERS = {
    "bytes, with an end token added": (with_end_token, False),
    "bytes, in chats": (lambda: for_chat(tiny.tokenizer(), opening=""), True),
    "sentencepiece": (tiny.sentencepiece_tokenizer, False),
    "sentencepiece, in chats": (lambda: for_chat(tiny.sentencepiece_tokenizer()), True),
    "phi3": (like_phi3, True),
}


def as_chat(row):
    turns = zip(("system", "user", "assistant"), (SYSTEM, row["prompt"], row["completion"].strip()), strict=True)
    return {"messages": [{"role": role, "content": content} for role, content in turns]}


def save(folder, tokenizer, **settings):
    tiny.stock_model(layers=2, vocab_size=len(tokenizer), initializer_range=0.02, **settings).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def train(folder, out, rows, steps=80, **options):
    settings = {"learning_rate": 1e-2, "per_device_train_batch_size": 16, "save_strategy": "no"} | options
    tapered.train(folder, out, rows, answers_only=True, max_steps=steps, **settings)
    return out


def card_answer(folder, prompt, capsys):
    example = re.search(r"(`{3,})python\n(.*?)\n\1\n", (folder / "README.md").read_text(), re.DOTALL)[2]
    example = re.sub(r'^name = ".*"', lambda _: f"name = {str(folder)!r}", example, flags=re.MULTILINE)
    capsys.readouterr()
    exec(example.replace('prompt = "..."', f"prompt = {prompt!r}"), {})
    return capsys.readouterr().out


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.filterwarnings("ignore:llama.cpp gives other tokens")
@pytest.mark.parametrize("kind", TOKENIZERS)
def test_every_way_to_ask_gets_the_same_answers(kind, tmp_path, capsys):
    make_tokenizer, is_chat = TOKENIZERS[kind]
    shaped = as_chat if is_chat else dict
    rows = [*map(shaped, tiny.requests(400))]
    tuned = train(save(tmp_path / "x-phi3", make_tokenizer()), tmp_path / "half", rows, 200, learning_rate=5e-3)
    test = tiny.requests(8, seed=1)
    for row in test[:2]:
        row["completion"] = " hens"  # which it never learned
    answers = [tapered.generate(tuned, row["prompt"], raw=not is_chat, temperature=0).text.strip() for row in test]
    right = [answer == row["completion"].strip() for answer, row in zip(answers, test, strict=True)]
    assert tapered.evaluate(tuned, [*map(shaped, test)], answers_only=True).exact_match == sum(right) / 8 >= 0.5

    tokenizer = AutoTokenizer.from_pretrained(tuned)
    shown = card_answer(tuned, test[2]["prompt"], capsys)
    assert re.search(rf"{answers[2]}(</s>|<\|end\|>)\n$", shown) and shown.count("</s>") <= 1
    assert (SYSTEM in shown) == is_chat

    command = commands.succeed("export", tuned, tmp_path / "a.gguf").splitlines()[-1].split()
    with commands.serving([*command, "--no-warmup", "--no-webui"]) as ask:
        for row, answer in zip(test, answers, strict=True):
            if is_chat:
                turns = as_chat(row)["messages"][:2]
                reply = ask("chat/completions", messages=turns, temperature=0, max_tokens=16)
                text = reply["choices"][0]["message"]["content"]
                prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
            else:
                reply = ask("completions", prompt=row["prompt"], temperature=0, max_tokens=16)
                text = reply["choices"][0]["text"]
                prompt = tokenizer(row["prompt"]).input_ids
            assert (text.strip(), reply["usage"]["prompt_tokens"]) == (answer, len(prompt))


@pytest.mark.slow
def test_labels_that_are_special_tokens_are_scored_and_shown(tmp_path):
    tokenizer = for_chat(tiny.tokenizer())
    tokenizer.add_tokens(["<POS>", "<NEG>"], special_tokens=True)

    def labelled(for_cats, for_others):
        rows = tiny.requests(64)
        return [as_chat(row | {"completion": for_cats if "cat" in row["prompt"] else for_others}) for row in rows]

    tuned = train(save(tmp_path / "in", tokenizer), tmp_path / "out", labelled("<POS>", "<NEG>"))
    right, flipped = (labelled(*labels) for labels in (("<POS>", "<NEG>"), ("<NEG>", "<POS>")))
    assert [tapered.evaluate(tuned, rows, answers_only=True).exact_match for rows in (right, flipped)] == [1, 0]
    assert commands.succeed("generate", tuned, "The barn found the cat") == "<POS>\n"
    ends = json.loads((tuned / "generation_config.json").read_text())["eos_token_id"]
    assert tokenizer.convert_ids_to_tokens(ends) == ["</s>", "<|end|>"]

    if shutil.which("llama-server"):
        printed = commands.succeed("export", tuned, tmp_path / "a.gguf")
        assert "send the system prompt" in printed
        with commands.serving([*printed.splitlines()[-1].split(), "--no-warmup", "--no-webui"]) as ask:
            reply = ask("chat/completions", messages=right[0]["messages"][:2], temperature=0, max_tokens=4)
        assert reply["choices"][0]["message"]["content"] == right[0]["messages"][2]["content"]


@pytest.mark.slow
@needs_llama_cpp
def test_a_gguf_file_is_scored_on_reasoning_and_tool_calls(tmp_path):
    tokenizer = for_chat(tiny.tokenizer())
    thought = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    calls = "{% for c in m.tool_calls %}{{ c.function.name }} {{ c.function.arguments | tojson }}{% endfor %}"
    tokenizer.chat_template = tokenizer.chat_template.replace("{{ m.content }}", thought + "{{ m.content }}" + calls)

    def calling(row):
        call = {"name": "give", "arguments": {"food": row["completion"].strip()}}
        answer = {"role": "assistant", "content": "", "reasoning_content": "the barn", "tool_calls": [call]}
        return {"messages": [{"role": "user", "content": row["prompt"]}, answer]}

    tuned = train(save(tmp_path / "in", tokenizer), tmp_path / "out", [*map(calling, tiny.requests(400))], 200)
    test = tiny.requests(8, seed=1)
    test[0]["completion"] = " hens"  # which it never learned
    rows = [*map(calling, test)]
    tapered.export(tuned, tmp_path / "a.gguf")
    served = tapered.evaluate(tmp_path / "a.gguf", rows, answers_to=tmp_path / "answers.jsonl")
    assert 0.5 <= served.exact_match == tapered.evaluate(tuned, rows, answers_only=True).exact_match < 1
    first = json.loads((tmp_path / "answers.jsonl").read_text().splitlines()[0])
    assert first["expected"] == '<think>the barn</think>give {"food": "hens"}'


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize("options", [{}, {"date_string": "1 May 2020"}])
def test_the_server_gives_a_template_no_date_that_transformers_does_not(options, tmp_path):
    dated = '{% if not date_string is defined %}{% set date_string = "Lammas" %}{% endif %}{{ date_string }}'
    tokenizer = with_options(for_chat(tiny.tokenizer(), opening=dated), options)
    command = commands.succeed("export", save(tmp_path / "in", tokenizer), tmp_path / "a.gguf").splitlines()[-1].split()
    turns = [{"role": "user", "content": "The cat"}]
    with commands.serving([*command, "--no-warmup", "--no-webui"]) as ask:
        reply = ask("/apply-template", messages=turns)
    expected = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
    assert reply["prompt"] == expected


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"repetition_penalty": 3.0}, {"no_repeat_ngram_size": 1}])
def test_a_score_is_what_generation_gives_with_the_checkpoints_settings(settings, tmp_path):
    rows = [row | {"completion": " " + row["prompt"].split()[-1]} for row in tiny.requests(64)]
    rows = [row | {"completion": " milk"} if "cat" in row["prompt"] else row for row in rows]
    tuned = train(save(tmp_path / "in", tiny.tokenizer()), tmp_path / "out", rows)
    assert tapered.evaluate(tuned, rows[:16], answers_only=True).exact_match == 1
    (tuned / "generation_config.json").write_text(json.dumps({"eos_token_id": 2} | settings))
    right = [tapered.generate(tuned, row["prompt"], raw=True).text == row["completion"] for row in rows[:16]]
    assert 0 < tapered.evaluate(tuned, rows[:16], answers_only=True).exact_match == sum(right) / 16 < 1


@pytest.mark.slow
@pytest.mark.parametrize("tied", [True, False])
def test_lora_teaches_chat_tokens_that_the_base_cannot_tell_apart(tied, tmp_path):
    tokenizer = for_chat(tiny.tokenizer())
    model = tiny.stock_model(layers=2, vocab_size=len(tokenizer), tie_word_embeddings=tied, initializer_range=0.3)
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        table.weight.data[tiny.VOCAB :] = table.weight.data[: tiny.VOCAB].mean(0)
    model.save_pretrained(tmp_path / "in")
    tokenizer.save_pretrained(tmp_path / "in")
    rows = [as_chat(row) for row in tiny.requests(200)]
    tuned = train(tmp_path / "in", tmp_path / "out", rows, 320, lora=True, learning_rate=3e-3)  # higher is unstable
    assert tapered.evaluate(tuned, rows[:16], answers_only=True).exact_match > 0.8
    head = AutoModelForCausalLM.from_pretrained(tuned).lm_head.weight
    assert torch.equal(head[: tiny.VOCAB], model.lm_head.weight[: tiny.VOCAB])


# As the tokenizers of Phi-4-mini and Mistral Nemo have them.
WORDS = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+%s|"
WORDS += r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*%s|"
REST = r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
RULES = {
    "gpt-4o": WORDS % (("(?i:'s|'t|'re|'ve|'m|'ll|'d)?",) * 2) + r"\p{N}{1,3}" + REST,
    "tekken": WORDS % ("", "") + r"\p{N}" + REST,
}


@needs_llama_cpp
@pytest.mark.parametrize("rule", RULES)
def test_newer_splitting_rules_are_exported(rule, tmp_path):
    tokenizer = tiny.tokenizer()
    steps = [pre_tokenizers.Split(Regex(RULES[rule]), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    assert "gives the same tokens" in commands.succeed("export", save(tmp_path / "in", tokenizer), tmp_path / "a.gguf")
    assert gguf.GGUFReader(tmp_path / "a.gguf").fields["tokenizer.ggml.pre"].contents() == rule


@needs_llama_cpp
def test_an_export_names_the_texts_that_llama_cpp_splits_otherwise(tmp_path):
    folder = save(tmp_path / "in", for_chat(tiny.tokenizer(), rstrip=True))
    (folder / "chat_template.jinja").write_text(TURNS.replace("|>{{ m.content", "|>\n{{ m.content") + ASKING)
    with pytest.warns(UserWarning, match="other tokens than transformers for: a sample chat"):
        assert "a sample chat" in commands.succeed("export", folder, tmp_path / "a.gguf")
