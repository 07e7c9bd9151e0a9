"""Rows that may lack their answers."""

import pytest
import tiny

from tapered import Data, TaperedError
from tapered.data.chats import Chat
from tapered.data.encoding import RowEncoder
from tapered.data.requests import plain_requests, read_requests
from tapered.data.system_prompts import without_system_prompt
from tapered.data.template_options import fixed_options, with_options

USER, SYSTEM = {"role": "user", "content": "The cat"}, {"role": "system", "content": "Say the food"}
ANSWER = {"role": "assistant", "content": "milk"}


def read(rows, **how):
    return read_requests(Data([rows], **how), tiny.tokenizer(), tiny.stock_config(), 100)[0]


@pytest.mark.parametrize(
    ("rows", "labelled"),
    [
        ([{"prompt": "a"}, {"Prompt": "b", "completion": "c"}, {"prompt": "d", "completion": None}], [0, 1, 0]),
        ([{"prompt": "a", "completion": "b"}, {"prompt": "c"}, {"prompt": "d", "completion": " "}], [1, 0, 0]),
        ([{"prompt": "a", "time": "noon on the first of May", "user": 3}], [0]),
        ([{"text": "a"}], [0]),
        ([{"instruction": "a"}, {"instruction": "a", "output": "b"}], [0, 1]),
        ([{"prompt": [USER]}, {"prompt": [USER], "completion": [ANSWER]}], [0, 1]),
        ([{"messages": [USER]}, {"messages": [USER, ANSWER]}, {"messages": [USER, ANSWER, USER]}], [0, 1, 0]),
        ([{"messages": [USER, ANSWER | {"content": ""}]}], [0]),
    ],
)
def test_a_row_is_labelled_if_it_ends_with_an_answer(rows, labelled):
    assert [request.is_labelled for request in read(rows)] == labelled


def test_an_open_row_is_asked_as_its_labelled_twin_is():
    encoder = RowEncoder(tiny.tokenizer(), 100)
    chats = [{"messages": [SYSTEM, USER, ANSWER, USER]}, {"messages": [SYSTEM, USER, ANSWER, USER, ANSWER]}]
    for rows in (chats, [{"prompt": "The cat\n"}, {"prompt": "The cat\n", "completion": "milk"}]):
        open_row, twin = read(rows)
        assert open_row.key == twin.key and open_row.questions(encoder)[0].prompt == twin.questions(encoder)[-1].prompt


@pytest.mark.parametrize(
    ("rows", "how", "cause"),
    [
        ([{"prompt": "a", "response": "b"}], {}, "--text-column prompt --text-column response"),
        ([{"q": "a", "answer": "b"}], {"text_columns": ["q", "anwser"]}, "no column 'anwser'"),
        ([{"prompt": "a"}, {"prompt": "", "id": 2}], {}, "Row 2 has no prompt"),
        ([{"messages": [SYSTEM]}], {}, "Row 1 has no request"),
        ([{"prompt": "a " * 200}], {}, "more than 100 tokens"),
    ],
)
def test_answers_are_never_silently_missed(rows, how, cause):
    with pytest.raises(TaperedError, match=cause):
        read(rows, **how)


def test_the_example_is_the_same_every_time_and_has_no_prompt_twice():
    first, second = (read("example:home") for _ in range(2))
    assert first == second and len({request.asked for request in first}) == len(first) == 2000


def test_a_template_without_the_system_prompt_drops_its_default_too():
    tokenizer = tiny.tokenizer()
    default = "{% if messages[0].role != 'system' %}<system> You are a helpful assistant{{ mood }}\n{% endif %}"
    tokenizer.chat_template = default + tiny.CHAT_TEMPLATE
    dropped = with_options(without_system_prompt(with_options(tokenizer, {"mood": "!"})), {"mood": "?"})
    prompts = {RowEncoder(dropped, 100).template.render(turns, ask=True) for turns in ([USER], [SYSTEM, USER])}
    assert prompts == {"<system> \n<user> The cat\n<assistant>"} and fixed_options(dropped) == {"mood": "?"}
    assert without_system_prompt(dropped) is dropped
    assert RowEncoder(dropped, 100).encode(read([{"messages": [SYSTEM, USER, ANSWER]}])[0].record)
    assert RowEncoder(without_system_prompt(tiny.tokenizer()), 100).prompt(Chat([SYSTEM, USER])) == RowEncoder(
        tiny.tokenizer(), 100
    ).prompt(Chat([USER]))


@pytest.mark.parametrize(("columns", "start"), [((), "Its columns"), (("questoin",), "no column questoin")])
def test_a_table_with_other_names_is_told_to_keep_its_answers(columns, start, tmp_path):
    (tmp_path / "rows.csv").write_text("Question,Answer\nThe cat,milk\n")
    with pytest.raises(TaperedError, match=f"{start}.*--text-column question --text-column answer"):
        plain_requests(Data([tmp_path / "rows.csv"], text_columns=columns))
