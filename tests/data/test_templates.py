"""What is learned is what a chat template writes, after the prompt that a server would send."""

import datetime
import json
import re
from pathlib import Path

import commands
import pytest
import tiny
import trl
from transformers import AutoTokenizer

import tapered
from tapered import Data, TaperedError
from tapered.data import read_task_rows, template_options
from tapered.data.encoding import RowEncoder
from tapered.data.template_options import fixed_options, with_job_date, with_options

TEMPLATES = {path.stem: path.read_text() for path in sorted(Path(trl.__file__).parent.glob("chat_templates/*.jinja"))}
CONFIG = tiny.stock_config(vocab_size=1000, max_position_embeddings=8192)
MARKUP = re.compile(r"<[|\uff5c/]?[A-Za-z_\u2581]+[|\uff5c]?>|\[/?[A-Z_]{3,}\]")
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "feed",
            "description": "Feed an animal",
            "parameters": {"type": "object", "properties": {"who": {"type": "string", "description": "Its name"}}},
        },
    }
]
CALL = {"id": "call12345", "type": "function", "function": {"name": "feed", "arguments": {"who": "Tibbles"}}}
THOUGHTS = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), "Cats purr")


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


# Each has its turns, and the texts that must be learned.
CHATS = {
    "plain": ([user("Who purrs?"), assistant("A cat"), user("Who barks?"), assistant("A dog")], ["A cat", "A dog"]),
    "reasoning": ([user("Who purrs?"), assistant("A cat", **THOUGHTS)], ["Cats purr", "A cat"]),
    "inline reasoning": (
        [user("Who purrs?"), assistant("<think>\nCats purr\n</think>\n\nA cat")],
        ["Cats purr", "A cat"],
    ),
    "tools": (
        [
            user("Feed it"),
            assistant("", tool_calls=[CALL]),
            {"role": "tool", "content": "eaten", "tool_call_id": "call12345", "name": "feed"},
            assistant("It ate"),
        ],
        ["Tibbles", "It ate"],
    ),
}


def tokenizer_for(template):
    """Its special tokens are the template's own markup, apart from the tags that real tokenizers leave as text."""
    tokenizer = tiny.tokenizer()
    markup = sorted(set(MARKUP.findall(template)))
    tokenizer.add_tokens(
        [tag for tag in markup if not re.search("think|tool_call>|arg_|THINK", tag)], special_tokens=True
    )
    tokenizer.chat_template = template
    return tokenizer


def read(tokenizer, rows, seq_len=8192):
    return read_task_rows(Data([rows]), tokenizer, CONFIG, seq_len)


def exchanges(rows):
    """Each answer's tokens, after all the tokens before it."""
    for row in (rows[index] for index in range(len(rows))):
        ids = row["input_ids"].tolist()
        marks = "".join("a" if label >= 0 else "p" for label in row["labels"])
        for run in re.finditer("a+", marks):
            yield ids[: run.start()], ids[run.start() : run.end()]


def served(tokenizer, turns, tools, ask, **options):
    """By the template itself. Those for pictures read content only in parts."""
    settings = {"tools": tools, "tokenize": False, "add_generation_prompt": ask, **options}
    try:
        text = tokenizer.apply_chat_template(turns, **settings)
    except Exception:
        text = ""
    if turns[0]["content"] in text:
        return text
    in_parts = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
    return tokenizer.apply_chat_template(in_parts, **settings)


def could_be_learned(tokenizer, turns, tools, texts, options):
    """Whether the template writes every answer, with its texts, straight after the prompt for it."""
    written = ""
    try:
        for index in (index for index, turn in enumerate(turns) if turn["role"] == "assistant"):
            prompt = served(tokenizer, turns[:index], tools, True, **options)
            whole = served(tokenizer, turns[: index + 1], tools, False, **options)
            if not whole.startswith(prompt):
                return False
            written += whole[len(prompt) :]
        shows_tools = tools is None or ("Feed an animal" in prompt and "eaten" in prompt)
    except Exception:
        return False
    return shows_tools and all(text in written for text in texts)


@pytest.mark.slow
@pytest.mark.parametrize("name", TEMPLATES)
def test_every_template_of_trl_gives_the_served_prompt_and_its_own_answer(name):
    tokenizer = tokenizer_for(TEMPLATES[name])
    for kind, (turns, texts) in CHATS.items():
        tools = TOOLS if kind == "tools" else None
        try:
            rows = read(tokenizer, [{"messages": turns, "tools": tools}])
        except TaperedError as error:
            for options in ({}, {"enable_thinking": True}, {"enable_thinking": False}):
                assert not could_be_learned(tokenizer, turns, tools, texts, options), (kind, error)
            continue

        options = rows.reading.template_options
        indices = [index for index, turn in enumerate(turns) if turn["role"] == "assistant"]
        learned = ""
        for index, (prompt, answer) in zip(indices, exchanges(rows), strict=True):
            asked = served(tokenizer, turns[:index], tools, True, **options)
            assert prompt == tokenizer(asked, add_special_tokens=False).input_ids, kind
            whole = served(tokenizer, turns[: index + 1], tools, False, **options)
            written = tokenizer.decode(answer)
            if written not in whole:  # the template has no end of turn, so the tokenizer's is added
                written = written.removesuffix("</s>")
            assert written in whole, kind
            rest = whole.rpartition(written)[2]  # some templates always open another turn
            assert asked.endswith(rest) or not re.search(r"\w{2}", MARKUP.sub("", rest)), kind
            assert tokenizer.added_tokens_decoder[answer[-1]].special, kind
            assert (asked + written).count("</think>") <= whole.count("</think>") + asked.endswith("</think>"), kind
            learned += written
        assert all(text in learned for text in texts), kind


@pytest.mark.parametrize(
    ("name", "kind", "options", "answer"),
    [
        ("qwen3_5_nothink", "reasoning", {"enable_thinking": True}, "Cats purr\n</think>\n\nA cat<|im_end|>"),
        ("qwen3_5_nothink", "plain", {}, "A cat<|im_end|>"),
        ("glm4_7", "plain", {"enable_thinking": False}, "A cat</s>"),
        ("phi3", "plain", {}, "A cat<|end|>"),
        ("llama3", "plain", {}, "A cat<|eot_id|>"),
        ("gptoss", "plain", {}, "<|channel|>final<|message|>A cat<|return|>"),
        ("gptoss", "tools", {}, ' to=functions.feed<|channel|>commentary json<|message|>{"who": "Tibbles"}<|call|>'),
    ],
)
def test_a_turn_is_learned_up_to_the_templates_own_end(name, kind, options, answer):
    tokenizer = tokenizer_for(TEMPLATES[name])
    rows = read(tokenizer, [{"messages": CHATS[kind][0]}])
    assert tokenizer.decode(next(exchanges(rows))[1]) == answer and rows.reading.template_options == options


@pytest.mark.parametrize("kind", ["inline reasoning", "reasoning", "plain"])
def test_reasoning_that_would_be_lost_or_never_closed_is_refused(kind):
    with pytest.raises(TaperedError, match=r"Row 1 (would lose its reasoning|has an answer that cannot follow)"):
        read(tokenizer_for(TEMPLATES["deepseek_r1_distill"]), [{"messages": CHATS[kind][0]}])


def test_a_switch_that_was_set_is_not_changed_to_suit_the_rows():
    tokenizer = with_options(tokenizer_for(TEMPLATES["qwen3_5_nothink"]), {"enable_thinking": False})
    with pytest.raises(TaperedError, match=r"cannot follow its prompt.*enable_thinking=false fixed"):
        read(tokenizer, [{"messages": CHATS["reasoning"][0]}])
    with pytest.raises(TaperedError, match="Give true or false"):
        with_options(tokenizer, {"enable_thinking": "no"})


def test_rows_from_a_generator_are_all_read_when_a_later_one_sets_the_switch():
    rows = ({"messages": CHATS[kind][0][:2]} for kind in ("plain", "plain", "reasoning"))
    assert len(read(tokenizer_for(TEMPLATES["qwen3_5_nothink"]), rows)) == 3


@pytest.mark.parametrize("value", [False, 7, None, 'a "b" {{ c }} %} #}\né'])
def test_an_option_is_what_the_template_would_be_given(value):
    plain = tokenizer_for("\n{{ mood }}|{{ strftime_now('%d %b %Y') }}|{{ messages[0].content }}")
    fixed = with_options(with_job_date(plain, "2020-02-29"), {"mood": value})
    assert fixed.apply_chat_template([user("Hi")], tokenize=False) == f"\n{value}|29 Feb 2020|Hi"
    assert fixed_options(fixed) == {"date": "2020-02-29", "mood": value} and not fixed_options(plain)


@pytest.fixture
def chat_source(source, tmp_path):
    folder = tmp_path / "in"
    tapered.convert_checkpoint(source, folder, schedule="keep")
    opening = "{{ strftime_now('%d %b') }}{% if enable_thinking is defined and not enable_thinking %} no{% endif %}\n"
    (folder / "chat_template.jinja").write_text(opening + tiny.CHAT_TEMPLATE)
    rows = [{"messages": [user(row["prompt"]), assistant(row["completion"])]} for row in tiny.requests(64)]
    return folder, ["--data", tiny.write_rows(tmp_path / "chats.jsonl", rows), "--answers-only"]


@pytest.mark.slow
@pytest.mark.parametrize("command", ["train", "convert"])
def test_the_result_remembers_an_option_and_records_the_day(command, chat_source, tmp_path):
    folder, data = chat_source
    options = {"train": ["--max_steps", 1], "convert": ["--size", 0.9]}[command]
    commands.succeed(command, folder, tmp_path / "out", *data, *options, "--template-option", "enable_thinking=false")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert " no<user>" in tokenizer.apply_chat_template([user("Hi")], tokenize=False)
    assert fixed_options(tokenizer) == {"enable_thinking": False}
    step = json.loads((tmp_path / "out/tapered_history.json").read_text())["steps"][-1]
    assert step["data"][0]["template_options"] == {"enable_thinking": False, "date": str(datetime.date.today())}
    assert "--template-option enable_thinking=false" in (tmp_path / "out/README.md").read_text()
    assert "no option 'thinkng'" in commands.refuse(tmp_path, "eval", folder, *data, "--template-option", "thinkng=1")


@pytest.mark.slow
@pytest.mark.parametrize("command", ["train", "convert"])
def test_a_run_resumes_on_a_later_day(command, chat_source, tmp_path, monkeypatch):
    folder, data = chat_source
    options = {"train": ["--max_steps", 12, "--resume"], "convert": ["--size", 0.9, "--heal-tokens", 9000]}[command]
    real_step = tapered.training.TaperedTrainer.training_step

    def step(trainer, *args, **kwargs):
        if trainer.state.global_step == 7:
            raise KeyboardInterrupt
        return real_step(trainer, *args, **kwargs)

    commands.succeed(command, folder, tmp_path / "whole", *data, *options)
    with monkeypatch.context() as patch:
        patch.setattr(tapered.training.TaperedTrainer, "training_step", step)
        assert commands.attempt(command, folder, tmp_path / "out", *data, *options).status == 130

    class Later(datetime.date):
        @classmethod
        def today(cls):
            return datetime.date(2031, 5, 5)

    monkeypatch.setattr(template_options, "datetime", type("Module", (), {"date": Later}))
    commands.succeed(command, folder, tmp_path / "out", *data, *options)
    assert (tmp_path / "out/model.safetensors").read_bytes() == (tmp_path / "whole/model.safetensors").read_bytes()


class Counting:
    """A tokenizer that counts the characters which it is given."""

    def __init__(self, tokenizer):
        self.tokenizer, self.characters = tokenizer, 0

    def __call__(self, text, **options):
        self.characters += len(text)
        return self.tokenizer(text, **options)

    def __getattr__(self, name):
        return getattr(self.tokenizer, name)


@pytest.mark.filterwarnings("ignore:.*cut short")
def test_only_what_is_kept_is_tokenised():
    tokenizer = Counting(tokenizer_for(TEMPLATES["smollm2"]))
    huge = "The cat went to the barn. " * 200_000
    rows = [{"prompt": huge, "completion": "milk"}, {"prompt": "The cat", "completion": huge}]
    assert read(tokenizer, rows, 100).lengths.tolist() == [100] and tokenizer.characters < 20_000

    chat = [user("The cat went"), assistant("to the barn")] * 200
    whole = tokenizer.apply_chat_template(chat, tokenize=False)
    tokenizer.characters = 0
    rows = read(tokenizer, [{"messages": chat}])
    assert rows[0]["input_ids"].tolist() == tokenizer.tokenizer(whole.rstrip()).input_ids
    assert tokenizer.characters < 3 * len(whole)


def test_a_row_past_the_limits_is_refused(monkeypatch):
    monkeypatch.setattr("tapered.data.rows.MOST_CHARACTERS", 50)
    with pytest.raises(TaperedError, match="Row 1 has 61 characters, and the limit is 50"):
        read(tiny.tokenizer(), [{"prompt": "a" * 60, "completion": "b"}])
    with pytest.raises(TaperedError, match="10,002 turns"):
        read(tiny.tokenizer(), [{"messages": [user("a"), assistant("b")] * 5001}])


def test_an_answer_that_joins_its_prompt_gains_no_space():
    tokenizer = tiny.sentencepiece_tokenizer()
    prompt, answer = RowEncoder(tokenizer, 99).pair("The ba", "rn")
    assert prompt == tokenizer("The ba").input_ids
    assert tokenizer.decode(prompt + answer, skip_special_tokens=True) == "The barn"


def test_a_long_chat_as_running_text_is_rendered_a_few_times_and_has_a_limit(monkeypatch):
    tokenizer, renders = tiny.tokenizer(), []
    render = tokenizer.apply_chat_template
    monkeypatch.setattr(tokenizer, "apply_chat_template", lambda *a, **k: renders.append(1) or render(*a, **k))
    results = [{"role": "tool", "content": "ok"}]
    tapered.data.tokenize([{"messages": [user("Go"), *results * 400, assistant("Done")]}], tokenizer, 1000)
    assert len(renders) < 6
    with pytest.raises(TaperedError, match="10,001 turns, and the limit is 10,000"):
        tapered.data.tokenize([{"messages": [user("Go"), *results * 10_000]}], tokenizer, 1000)


def test_generation_knows_the_end_of_a_call_to_a_tool():
    tokenizer = tokenizer_for(TEMPLATES["gptoss"])
    assert tokenizer.convert_ids_to_tokens(RowEncoder(tokenizer, 4096).answer_ends) == ["<|return|>", "<|call|>"]
