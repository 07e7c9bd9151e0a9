import csv
import json
import zipfile

import commands
import datasets
import pytest
import tiny
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from tapered import Data, TaperedError
from tapered.data import read_task_rows, tokenize

TOKENIZER, CONFIG = tiny.tokenizer(), tiny.stock_config()
TOOL_TEMPLATE = (
    "{% if tools %}{{ tools | map(attribute='function.name') | join }}|{% endif %}"
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% for c in m.tool_calls %}"
    "{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def turns(asked, said, role="role", content="content", names=("user", "assistant")):
    return [{role: names[0], content: asked}, {role: names[1], content: said}]


def parts(text):
    return [{"type": "text", "text": text[:2]}, {"type": "text", "text": text[2:]}]


def chat(asked, said):
    return f"<user> {asked}\n<assistant> {said}\n"


# A row from a request and its answer, and the text that it means.
SHAPES = {
    "text": (lambda a, b: {"text": a}, lambda a, b: a),
    "sentence": (lambda a, b: {"sentence": a}, lambda a, b: a),
    "pair": (lambda a, b: {"prompt": a, "completion": b}, lambda a, b: f"{a}\n{b}"),
    "messages": (lambda a, b: {"messages": turns(a, b)}, chat),
    "parts": (lambda a, b: {"messages": turns(parts(a), parts(b))}, chat),
    "sharegpt": (lambda a, b: {"conversations": turns(a, b, "from", "value", ("human", "gpt"))}, chat),
    "alpaca": (lambda a, b: {"instruction": a, "input": "", "output": b}, chat),
    "alpaca input": (lambda a, b: {"instruction": "Do", "input": a, "output": b}, lambda a, b: chat(f"Do\n{a}", b)),
    "turn pair": (lambda a, b: {"prompt": turns(a, b)[:1], "completion": turns(a, b)[1:]}, chat),
    "mixed pair": (lambda a, b: {"prompt": turns(a, b)[:1], "completion": b}, chat),
    "own name": (lambda a, b: {"dialog": turns(a, b)}, chat),
    "list": (lambda a, b: {"lines": [a, b]}, None),
    "struct": (lambda a, b: {"data": {"question": a, "answer": b}}, None),
    "odd turns": (lambda a, b: {"messages": turns(a, b, "speaker", "words")}, None),
    "picture": (lambda a, b: {"messages": turns([{"type": "image"}, *parts(a)], parts(b))}, None),
}
BESIDE = {"id": "chat-0001", "title": "A name", "score": 3, "tags": ["x"], "meta": {"by": "y"}, "source": "web"}
WORDS = st.text('ab é,;"\t\n0', min_size=1, max_size=12).map(lambda text: f"w{text}.")


def save(rows, path):
    if path.suffix == ".parquet":
        datasets.Dataset.from_list(rows).to_parquet(path)
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows[0] if len(rows) == 1 else rows, indent=1))
    elif path.suffix == ".jsonl":
        tiny.write_rows(path, rows)
    else:
        with path.open("w", newline="") as file:
            writer = csv.writer(file, delimiter="\t" if path.suffix == ".tsv" else ",")
            writer.writerow(rows[0])
            writer.writerows([[v if isinstance(v, str | int) else json.dumps(v) for v in row.values()] for row in rows])
    return path


def read(source, tokenizer=TOKENIZER):
    return ["".join(document) for document in Data([source]).documents(tokenizer)]


@settings(max_examples=150)
@given(
    st.sampled_from(sorted(SHAPES)),
    st.lists(st.tuples(WORDS, WORDS), min_size=1, max_size=3),
    st.lists(st.sampled_from(sorted(BESIDE)), max_size=2),
    st.sampled_from([".jsonl", ".json", ".parquet", ".csv", ".tsv"]),
    st.sampled_from([str, str.title]),
)
def test_rows_of_any_shape_are_read_right_or_refused(tmp_path_factory, shape, texts, beside, suffix, case):
    (make, mean), extra = SHAPES[shape], {name: BESIDE[name] for name in beside}
    rows = [{case(name): value for name, value in (extra | make(*pair)).items()} for pair in texts]
    try:
        found = read(save(rows, tmp_path_factory.mktemp("rows") / f"rows{suffix}"))
    except TaperedError:
        is_guess = shape in ("sentence", "own name") and (set(beside) - {"id", "score", "source"} or "sv" in suffix)
        assert mean is None or is_guess or (suffix == ".tsv" and "\\n" in str(texts))
    else:
        assert mean is not None and found == [mean(*pair) for pair in texts]


@pytest.mark.parametrize("shape", [name for name, (_, mean) in SHAPES.items() if mean is chat])
def test_each_kind_of_chat_has_the_same_answers(shape):
    rows = [{"id": "chat-0001"} | SHAPES[shape][0]("The cat", "milk")]
    row = read_task_rows(Data([rows]), TOKENIZER, CONFIG, None)[0]
    assert TOKENIZER.decode(row["labels"][row["labels"] >= 0]) == " milk\n</s>"
    assert TOKENIZER.decode(row["input_ids"][row["labels"] < 0]) == "<user> The cat\n<assistant>"


def test_alpaca_needs_no_template():
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = None
    rows = [{"instruction": "Feed", "input": "the cat", "output": "milk", "text": "Feed the cat milk"}]
    row = read_task_rows(Data([rows]), tokenizer, CONFIG, None)[0]
    assert tokenizer.decode(row["input_ids"][row["labels"] < 0]) == "Feed\nthe cat\n"
    assert read(rows, tokenizer) == ["Feed the cat milk"]


TOOLS = [{"type": "function", "function": {"name": "feed", "description": "", "parameters": {}}}]
CALL = {"id": "1", "type": "function", "function": {"name": "feed", "arguments": '{"who": "cat"}'}}
OPENAI = [
    {"role": "user", "content": "Go"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "fed", "tool_call_id": "1"},
    {"role": "assistant", "content": "Done"},
]
SAID = {"human": "Go", "function_call": json.dumps(CALL["function"]), "observation": "fed", "gpt": "Done"}


@pytest.mark.parametrize(
    "row",
    [
        {"messages": OPENAI, "tools": TOOLS},
        {"conversations": [{"from": who, "value": text} for who, text in SAID.items()], "tools": json.dumps(TOOLS)},
    ],
)
def test_tool_calls_reach_a_template_that_has_them(row):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = TOOL_TEMPLATE
    assert read([row], tokenizer) == [
        'feed|<user>Go</s><assistant>feed{"who": "cat"}</s><tool>fed</s><assistant>Done</s>'
    ]
    labels = read_task_rows(Data([[row]]), tokenizer, CONFIG, None)[0]["labels"]
    assert tokenizer.decode(labels[labels >= 0]) == 'feed{"who": "cat"}</s>Done</s>'
    with pytest.raises(TaperedError, match="Row 1 would lose its tool calls"):
        read([row])


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.tsv", 'id\ttext\n1\t"Go on\n2\tsecond\n3\tthe end"\n', "Line 2 opens a quote that line 4 closes"),
        ("a.tsv", 'text\n"Go on\nsecond\nthe end"\n', "Line 2 opens a quote that line 4 closes"),
        ("a.csv", 'id,text\n1,"Go on\n2,second\n3,the end"\n', "Line 2 opens a quote that line 4 closes"),
        ("a.tsv", 'id\ttext\n1\tfirst\n2\t"Go" on\n', "Line 3 opens a quote"),
        ("a.csv", 'id,text\na1,"Go on\na2,second\na3,the end"\n', "Line 2 opens"),
        ("a.tsv", 'id\ttext\n1\t"Go on\n2\n3\tthe end"\n', "Line 2 opens"),
        ("a.jsonl", '{"article": 17, "source": "The real text is here"}\n', "--text-column"),
        ("a.jsonl", '{"text": "t-1", "dialog": [{"role": "user", "content": "a"}]}\n', "--text-column"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": "a"}], "response": "b"}\n', "has response beside"),
        ("a.jsonl", '{"system": "a", "prompt": "b", "completion": "c"}\n', "has system beside"),
        ("a.jsonl", '{"messages": [{"role": "assistant", "content": null, "parts": ["a"]}]}\n', "no content"),
        ("a.csv", "The cat went\nThe dog went\n", "--text-column"),
        ("a.jsonl", '{"text": "\\ud83d\\ude00 \\\\ud83d"}\n\n{"text": "\\ud83d"}\n', "Line 3 holds"),
        ("a.json", '[\n\n{"text": "a"},\n{"text": "\\uDE00"}]', "Line 4 holds"),
        ("a.jsonl", '{"name": "doc-1", "lines": ["a", "b"]}\n', "name, lines.*--text-column"),
        ("a.jsonl", '{"id": "doc-1", "views": 7}\n', "--text-column"),
        ("a.jsonl", '{"text": "a"}\n{"text": null, "prompt": "b", "completion": "c"}\n', "Row 2 has prompt and"),
    ],
)
def test_what_is_in_doubt_is_named(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)
    with pytest.raises(TaperedError, match=cause):
        read(tmp_path / name)


@pytest.mark.parametrize(
    ("row", "text"),
    [
        ({"conversation": "chat-1", "turns": turns("a", "b")}, chat("a", "b")),
        ({"conversation": "chat-1", "messages": turns("a", "b")}, chat("a", "b")),
        ({"messages": 2, "body": "The text"}, "The text"),
        ({"system_prompt": "s", "messages": turns("a", "b")}, "<system> s\n" + chat("a", "b")),
        ({"prompt": repr(turns("a", "b")[:1]), "completion": repr(turns("a", "b")[1:])}, chat("a", "b")),
    ],
)
def test_a_columns_name_counts_only_with_the_right_kind_of_value(row, text):
    assert read([row]) == [text]


def test_a_zip_is_read_as_the_file_in_it(tmp_path):
    with zipfile.ZipFile(tmp_path / "archive.zip", "w") as archive:
        archive.writestr("rows.csv", "id,text\n1,The cat\n")
    assert read(tmp_path / "archive.zip") == ["The cat"]


def test_a_template_that_drops_the_system_turn_is_refused():
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = tiny.CHAT_TEMPLATE.replace("in messages", "in messages if m.role != 'system'")
    with pytest.raises(TaperedError, match="lose its system turn"):
        read([{"system": "s", "messages": turns("a", "b")}], tokenizer)


@pytest.mark.parametrize("column", ["sentence", "tweet"])
def test_one_column_is_read_alike_from_every_kind_of_file(tmp_path, column):
    rows = [{column: "The cat, and the dog"}, {column: "007"}]
    paths = [save(rows, tmp_path / f"a{suffix}") for suffix in (".jsonl", ".csv", ".tsv")]
    (tmp_path / "a.jsonl.zst").write_bytes(zstandard.compress(paths[0].read_bytes()))
    assert [read(path) for path in (*paths, tmp_path / "a.jsonl.zst")] == [["The cat, and the dog", "007"]] * 4


@pytest.mark.slow
@pytest.mark.parametrize("command", ["eval", "convert", "train", "analyze"])
def test_each_command_says_what_it_read(source, tmp_path, command):
    rows = [{"id": "chat-0001"} | SHAPES["sharegpt"][0]("The cat", "milk")] * 40
    tokens = len(tokenize(Data([rows]), TOKENIZER, tiny.VOCAB))
    options = {"eval": [], "train": [tmp_path / "out", "--max_steps", 1]}.get(
        command, [tmp_path / "out", "--samples", 8]
    )
    said = commands.attempt(command, source, *options, "--data", save(rows, tmp_path / "a.jsonl"), "--seq-len", 16).err
    assert f"40 rows (column conversations), {tokens:,} tokens" in said and repr(chat("The cat", "milk")) in said
    assert "Not read: id" in said


@pytest.mark.slow
@pytest.mark.parametrize(
    ("row", "options", "column"),
    [
        ({"text": 0}, [], "text"),
        ({"own": 0, "text": 0}, [], "own"),
        ({"a": 0, "own": 0}, ["--eval-text-column", "a"], "a"),
    ],
)
def test_each_source_has_its_own_columns(source, tmp_path, row, options, column):
    data = save([{"own": tiny.story(9), "other": "x"}], tmp_path / "a.jsonl")
    held = save([dict.fromkeys(row, tiny.story(9, seed=1))], tmp_path / "b.jsonl")
    given = ["--data", data, "--text-column", "own", "--eval-data", held, "--max_steps", 1, *options]
    assert f"b.jsonl: 1 row (column {column})" in commands.attempt("train", source, tmp_path / "out", *given).err


def test_a_configuration_passes_only_to_a_data_set_that_has_it(monkeypatch):
    monkeypatch.setattr(datasets, "get_dataset_config_names", {"user/a": ["en"], "user/b": ["default"]}.get)
    data = Data(["user/a"], config="en")
    assert [data.like([name]).config for name in ("user/a", "user/b")] == ["en", None]
    assert data.like(["user/b"], config="de").config == "de"
