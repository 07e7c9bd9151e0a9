"""A value is read as it was written, in every format."""

import decimal
import json

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny

import tapered
from tapered import Data, TaperedError
from tapered.data import Reading

TOKENIZER = tiny.tokenizer()
STAFF = '[{"name": "A", "role": "CEO"}]'
TURN = '[{"role": "assistant", "content": "Hi"}]'


def contents(source, *columns):
    (part,) = Data([source], text_columns=columns).parts()
    return [record.content for record in part.answered_records(TOKENIZER, Reading(""))]


def file(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    return tmp_path / name


@pytest.mark.parametrize(
    ("written", "text"),
    [
        ("19.90", "19.90"),
        ("1e3", "1e3"),
        ("true", "true"),
        ("7", "7"),
        ("NaN", ""),
        ("null", ""),
        (json.dumps(STAFF), STAFF),
        (json.dumps(TURN), TURN),
        (STAFF, STAFF),
        ('{"price": 19.90, "é": [true, null]}', '{"price": 19.90, "é": [true, null]}'),
        ('[{"type": "text", "value": "hi"}]', "hi"),
        ('[{"type": "person", "name": "A"}]', '[{"type": "person", "name": "A"}]'),
    ],
)
def test_a_completion_in_json(written, text, tmp_path):
    assert contents(file(tmp_path, "a.jsonl", f'{{"prompt": "Q", "completion": {written}}}\n')) == [["Q", text]]


@pytest.mark.parametrize(
    ("values", "texts"),
    [
        (pa.array([19.9, None, float("nan")], pa.float32()), ["19.9", "", ""]),
        (pa.array([True, False]), ["true", "false"]),
        (pa.array([decimal.Decimal("19.90")]), ["19.90"]),
        (pa.array([{"on": True}, {"minutes": 5}]), ['{"on": true}', '{"minutes": 5}']),
    ],
)
def test_a_completion_in_parquet(values, texts, tmp_path):
    pq.write_table(pa.table({"prompt": ["Q"] * len(values), "completion": values}), tmp_path / "a.parquet")
    assert contents(tmp_path / "a.parquet") == [["Q", text] for text in texts]


def test_a_missing_answer_is_no_answer(tmp_path):
    path = file(tmp_path, "a.jsonl", '{"prompt": "Q", "completion": "A"}\n{"prompt": "R", "completion": NaN}\n')
    with pytest.raises(TaperedError, match="Row 2 has no answer"):
        tapered.data.read_task_rows(path, TOKENIZER, tiny.stock_config(), None)


def test_tool_calls_gain_no_arguments_from_other_rows(tmp_path):
    calls = [{"name": "lamp", "arguments": {"on": True}}, {"name": "timer", "arguments": {"minutes": 5}}]
    turns = [[{"role": "user", "content": "Go"}, {"role": "assistant", "tool_calls": [call]}] for call in calls]
    rows = [{"messages": each} for each in turns]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    expected = contents(tiny.write_rows(tmp_path / "a.jsonl", rows))
    assert [chat.turns[1]["tool_calls"][0]["function"] for chat in expected] == calls
    assert contents(tmp_path / "a.parquet") == contents(datasets.Dataset(pa.Table.from_pylist(rows))) == expected


def test_json_in_a_table_is_text_unless_its_column_is_a_chats(tmp_path):
    cell = '"' + TURN.replace('"', '""') + '"'
    assert contents(file(tmp_path, "a.csv", f"prompt,completion\nQ,{cell}\n")) == [["Q", TURN]]
    assert contents([{"prompt": TURN, "completion": "A summary"}]) == [[TURN, "A summary"]]


@pytest.mark.parametrize(
    "row",
    [
        {"conversations": [{"from": "human", "value": "Q"}], "chosen": {"from": "gpt", "value": "A"}},
        {"prompt": "Q", "chosen": {"role": "assistant", "content": "A"}},
        {"prompt": [{"role": "user", "content": "Q"}], "chosen": [{"role": "assistant", "content": "A"}]},
    ],
)
def test_the_advice_for_preference_rows_works(row):
    rows = [row | {"rejected": row["chosen"]}]
    with pytest.raises(TaperedError, match="--text-column") as refusal:
        contents(rows)
    advised = [part.split()[0].rstrip(".") for part in str(refusal.value).split("--text-column ")[1:]]
    (chat,) = contents(rows, *advised)
    assert chat.turns == [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]


@pytest.mark.parametrize(
    "opening",
    [
        'prompt,completion,"notes, misc"',
        "Requests,March\nprompt,completion,notes",
        "Our prompt,completion\n,,\nprompt,completion,notes",
        "Prompt,2024\nprompt,completion,notes",
    ],
)
def test_a_tables_header_is_found_and_its_cells_keep_their_spaces(opening, tmp_path):
    assert contents(file(tmp_path, "a.csv", f"{opening}\nThe cat, milk,\n")) == [["The cat", " milk"]]


def test_a_list_of_rows_is_data(source):
    rows = tiny.requests(4)
    assert tapered.evaluate(source, rows, answers_only=True) == tapered.evaluate(
        source, Data([rows]), answers_only=True
    )


def test_entities_of_the_type_text_are_not_taken_for_parts():
    entities = [{"type": "text", "value": "hi", "start": 3}, {"type": "text", "value": "yo", "start": 9}]
    assert contents([{"prompt": "Q", "completion": entities}]) == [["Q", json.dumps(entities)]]


@pytest.mark.parametrize(
    ("prompt", "answer", "cause"),
    [
        (None, {"content": "A"}, "has no prompt"),
        ("Q", {"tool_calls": [{"name": "f", "arguments": {"x": [float("nan")]}}]}, "has NaN in a tool call"),
    ],
)
def test_a_missing_part_of_a_chat_is_not_learned(prompt, answer, cause):
    rows = [{"system": "Be brief", "prompt": prompt, "completion": [{"role": "assistant", **answer}]}]
    with pytest.raises(TaperedError, match=f"Row 1 {cause}"):
        contents(rows)
