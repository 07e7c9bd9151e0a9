import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from tapered import Data, TaperedError
from tapered.data import read_task_rows
from tapered.data.examples import IGNORED, SimilarLengths

CHATML = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
# As templates for reasoning models do, it drops the thoughts of every turn but the last.
FORGETFUL = CHATML.replace("m.content", "m.content if loop.last else m.content.split('|')[-1]")
# As Mistral's does, it shows the system text only while the question is the last turn.
LATE_SYSTEM = (
    "{% for m in messages[1:] %}{% if m.role == 'user' %}<s>{{ messages[0].content + ': ' if loop.last }}"
    "{{ m.content }}>{% else %} {{ m.content }}</s>{% endif %}{% endfor %}"
)
CHAT = [
    {"role": role, "content": content}
    for role, content in zip(
        ["system", *["user", "assistant"] * 2], ["Be", "cat", "a|milk", "dog", "b|bones"], strict=True
    )
]


@pytest.fixture(scope="module")
def tokenizer():
    return tiny.tokenizer()


def read(data, tokenizer, seq_len=None):
    return read_task_rows(data if isinstance(data, Data) else Data([data]), tokenizer, tiny.stock_config(), seq_len)


def shown(rows, tokenizer):
    """Each row's text, with brackets round what is scored."""
    texts = []
    for row in (rows[index] for index in range(len(rows))):
        pairs = zip(row["input_ids"].tolist(), row["labels"].tolist(), strict=True)
        parts = (tokenizer.decode(i) if label == IGNORED else f"[{tokenizer.decode(label)}]" for i, label in pairs)
        texts.append("".join(parts).replace("][", ""))
    return texts


def test_only_the_completion_and_the_end_token_are_scored(tokenizer):
    rows = read([{"Prompt": "The cat\n", "completion": "milk"}, {"Prompt": "The ba", "completion": "rn"}], tokenizer)
    assert shown(rows, tokenizer) == ["The cat\n[milk</s>]", "The ba[rn</s>]"]
    assert rows[1]["input_ids"][rows[1]["labels"] == IGNORED].tolist() == tokenizer("The ba").input_ids


def test_the_last_named_column_is_the_answer(tokenizer):
    data = Data([[{"a": 0, "q": "How many", "c": "hens"}]], text_columns=["q", "c", "a"])
    assert shown(read(data, tokenizer), tokenizer) == ["How many\nhens[0</s>]"]


@pytest.mark.parametrize(
    ("template", "row", "expected"),
    [
        (CHATML, {"messages": CHAT}, ["{start}[a|milk</s>]\n{next}[b|bones</s>]"]),
        (CHATML, {"prompt": CHAT[:4], "completion": CHAT[4:]}, ["{start}a|milk</s>\n{next}[b|bones</s>]"]),
        (FORGETFUL, {"messages": CHAT}, ["{start}[a|milk</s>]", "{start}milk</s>\n{next}[b|bones</s>]"]),
        (LATE_SYSTEM, {"messages": CHAT[:3]}, ["<s>Be: cat>[ a|milk</s>]"]),
        (tiny.CHAT_TEMPLATE, {"messages": CHAT[1:3]}, ["<user> cat\n<assistant>[ a|milk\n</s>]"]),
    ],
)
def test_assistant_turns_are_found_without_generation_marks(template, row, expected):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = template
    parts = {"start": "<s>system\nBe</s>\n<s>user\ncat</s>\n<s>assistant\n", "next": "<s>user\ndog</s>\n<s>assistant\n"}
    assert shown(read([row], tokenizer), tokenizer) == [text.format(**parts) for text in expected]


def test_chats_that_open_alike_are_different_prompts():
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = CHATML
    chats = [
        [*CHAT[:3], {"role": "user", "content": ask}, CHAT[reply]] for ask, reply in [("a", 2), ("a", 4), ("b", 2)]
    ]
    first, same, other = read([{"messages": chat} for chat in chats], tokenizer).prompt_keys()
    assert first == same != other


def test_rows_cut_short_are_counted(tokenizer):
    pairs = [(" the", " the"), (" the", " the" * 9), (" the" * 9, " the")]
    with pytest.warns(UserWarning, match=r"2 of 3 rows .* cut short at 6 tokens. 1 of those lose"):
        rows = read([{"prompt": p, "completion": c} for p, c in pairs], tokenizer, 6)
    assert shown(rows, tokenizer) == [" the[ the</s>]", f" the[{' the' * 5}]"]
    assert rows.is_whole.tolist() == [True, False] and rows.left_out == 1


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"text": "The cat"}, "needs rows with an answer"),
        ({"prompt": "The cat"}, "needs rows with an answer"),
        ({"prompt": "The cat", "completion": " "}, "Row 1 has no answer"),
        ({"prompt": None, "completion": "milk"}, "Row 1 has no prompt"),
        ({"messages": CHAT[:2]}, "no assistant turn"),
        ({"prompt": CHAT[:2], "completion": ["milk"]}, "holds a list where text"),
    ],
)
def test_a_row_with_no_answer_is_refused(tokenizer, row, cause):
    with pytest.raises(TaperedError, match=cause):
        read([row], tokenizer)


@given(st.integers(1, 300), st.integers(1, 20))
def test_an_epoch_has_every_row_once(count, batch):
    assert sorted(SimilarLengths(np.arange(count) % 7, batch, seed=0)) == list(range(count))


def test_batches_waste_little_on_padding_and_differ_by_epoch():
    lengths = np.random.default_rng(0).integers(10, 100, 1024)
    sampler = SimilarLengths(lengths, 16, seed=0)
    first = list(sampler)
    assert 16 * lengths[first].reshape(-1, 16).max(1).sum() < 1.07 * lengths.sum()
    sampler.set_epoch(1)
    assert list(sampler) != first
