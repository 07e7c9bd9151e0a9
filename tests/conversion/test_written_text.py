import itertools

import commands
import numpy as np
import pytest
import tiny
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import tapered
from tapered.conversion.corpora import scripts, text
from tapered.conversion.corpora.mixing import mix_to_weigh
from tapered.conversion.corpora.writing import _next_token, write_rows
from tapered.conversion.healing.steps import Steps
from tapered.conversion.options import Options
from tapered.data import Tokens
from tapered.devices import Compute
from tapered.training.packing import PackedWindows

CPU = Compute(torch.device("cpu"))
TEMPLATE = (
    "<s>Be kind.{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


@pytest.fixture(scope="module")
def model(source):
    return tapered.convert(source, "keep")


def with_template(template):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = template
    return tokenizer


def followed(script, tokenizer, says, length):
    """The script's text, where the model writes `says` again and again, whenever it is asked."""
    drawn = itertools.cycle(tokenizer(says).input_ids)
    tokens = []
    while len(tokens) < length:
        token = next(script)
        while token is None:
            token = script.send(next(drawn))
        tokens.append(token)
    return tokenizer.decode(tokens)


@pytest.mark.parametrize(
    ("opening", "says", "asked"),
    [
        ("Who", " went?cat</s>", "Who went?"),
        ("Who", " went</s>cat</s>", "Who went"),
        ("Who", " went\ncat</s>", "Who went"),
        ("Who", " the" * 24 + "cat</s>", "Who" + " the" * 24),
        ("Tell me.", "cat</s>", "Tell me."),
    ],
)
def test_a_chat_is_what_the_template_would_write(opening, says, asked, model, monkeypatch):
    monkeypatch.setattr(scripts, "request_opening", lambda _: opening)
    tokenizer = with_template(TEMPLATE)
    turns = [{"role": "user", "content": asked}, {"role": "assistant", "content": "cat"}] * 2
    script = next(iter(scripts.Scripts(model, tokenizer, 300, seed=0)))
    assert followed(script, tokenizer, says, 300).startswith(tokenizer.apply_chat_template(turns, tokenize=False))


def test_a_token_that_ends_a_request_is_not_written():
    def script():
        yield None
        yield 7

    assert _next_token(script(), drawn=3) == 7


@pytest.mark.parametrize(
    ("template", "chats"), [(TEMPLATE, 30), (None, 0), ("{{ raise_exception('A system turn comes first') }}", 0)]
)
def test_only_a_model_with_a_usable_template_writes_chats(template, chats, model):
    tokenizer = with_template(template)
    texts = tokenizer.batch_decode(write_rows(model, 40, 40, CPU, tokenizer))
    assert sum(each.startswith("<s>Be kind.[user]") for each in texts) == chats
    assert len({each[:24] for each in texts}) > 15


def test_rows_that_a_system_prompt_would_fill_hold_documents(model, capsys):
    tokenizer = with_template(TEMPLATE.replace("Be kind.", tiny.story(10)))
    rows = write_rows(model, 12, 40, CPU, tokenizer)
    assert len(rows.unique(dim=0)) == 12
    assert "raise --seq-len" in capsys.readouterr().err


def test_written_tokens_are_drawn_from_the_models_own_distribution(model):
    rows = write_rows(model, 4000, 2, CPU)
    assert rows[:, 0].eq(model.config.bos_token_id).all()
    shares = rows[:, 1].bincount(minlength=tiny.VOCAB) / len(rows)
    assert_close(shares, model(rows[:1, :1]).logits[0, 0].softmax(-1), atol=0.025, rtol=0)


@pytest.fixture
def mixed_text(model, tmp_path, monkeypatch):
    monkeypatch.setattr(text, "WRITTEN_LENGTH", 4)
    (tmp_path / "text.txt").write_text(tiny.story(300))

    def make(**options):
        options = Options(data=tmp_path / "text.txt", seq_len=10, **options)
        corpus = text.Text(options, model.config, with_template(None), CPU)
        corpus.prepare(model, None)
        return corpus

    return make


def test_a_healing_on_plenty_of_data_sees_each_written_row_once(mixed_text):
    steps = Steps(mixed_text(heal_tokens=1280).training, 1280, seed=0)
    rows = [steps.row(step, place) for step in range(steps.count) for place in range(steps.size)]
    written = [tuple(row["input_ids"].tolist()) for row in rows if "is_written" in row]
    assert len(rows) == 128
    assert len(written) == len(set(written)) == 32


def test_no_row_is_weighed_twice_and_a_short_healing_still_weighs_on_enough():
    def numbers(data_rows, written_rows):
        data, written = (PackedWindows.of(Tokens(np.arange(4 * count)), 4) for count in (data_rows, written_rows))
        rows = mix_to_weigh(data, written, 0.25, 64, np.random.default_rng(0))
        return [("is_written" in rows[index], rows[index]["input_ids"][0].item()) for index in range(len(rows))]

    assert len(numbers(5, 100)) == len(set(numbers(5, 100))) == 5 + 16
    assert len(set(numbers(100, 2))) == 64


@pytest.mark.parametrize(("share", "expected"), [(None, 0.25), (0, 0), (0.9, 0.9)])
@pytest.mark.parametrize("tokens", [1000, 16000])
def test_the_share_of_written_rows_holds_whether_the_data_is_long_or_short(share, expected, tokens, mixed_text):
    training = mixed_text(heal_tokens=tokens, written_share=share).training
    rows = [training[index] for index in range(len(training))]
    assert {len(row["input_ids"]) for row in rows} == {10}
    assert sum("is_written" in row for row in rows) / len(rows) == pytest.approx(expected, abs=0.01)


def test_the_notes_say_what_was_written_and_when_the_data_was_too_short(mixed_text):
    assert mixed_text(heal_tokens=100, written_share=0).healing_notes() == []
    text = mixed_text(heal_tokens=1_000_000, written_share=0.5)
    tokens = 10 * len(text.split.training_starts())
    written, repeated = text.healing_notes()
    assert "wrote 50%" in written
    assert f"only {tokens:,} tokens" in repeated and f"read {round(500_000 / tokens)} times" in repeated


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--written-share 0.5 --heal-tokens 9", "Give --data"),
        ("--written-share 0.5 --data TEXT", "Give --heal-tokens"),
        ("--written-share 0.5 --data TEXT --heal-tokens 9 --answers-only", "Drop --written-share"),
        ("--written-share 1 --data TEXT --heal-tokens 9", "from 0 to 0.9"),
        ("--written-share 25 --data TEXT --heal-tokens 9", "from 0 to 0.9"),
    ],
)
def test_a_written_share_that_cannot_apply_is_refused(options, cause, source, text_file, tmp_path):
    words = [text_file if word == "TEXT" else word for word in options.split()]
    assert cause in commands.refuse(tmp_path, "convert", source, tmp_path / "out", *words)


@pytest.mark.filterwarnings("ignore:.*calibration tokens are few")
def test_a_loaded_model_whose_folder_is_gone_still_writes_its_text(source, tmp_path):
    stock = AutoModelForCausalLM.from_pretrained(source)
    stock.name_or_path = str(tmp_path / "gone")
    report = tapered.convert(stock, samples=2, seq_len=8).conversion_report
    assert report.closeness.divergence > 0 and not report.answers
