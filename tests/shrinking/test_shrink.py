import itertools
import json
import shlex
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import commands
import distributed_worker
import pytest
import tiny
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

import tapered
from tapered.conversion.corpora.task import TASK_OBJECTIVE
from tapered.conversion.healing import deadline
from tapered.conversion.healing.learning import HealingTrainer
from tapered.conversion.healing.steps import Steps
from tapered.conversion.healing.training import Healing
from tapered.data import read_task_rows
from tapered.devices import CPU, Compute
from tapered.inference.answering import Answerer
from tapered.shrinking.course import Course
from tapered.shrinking.journal import Journal

SYSTEM = {"role": "system", "content": "The owl went to the barn and found mice near the barn. Tell what it eats."}
QUICK = ["--size", 0.5, "--heal-tokens", 20_000, "--keep", 0.01, "--dtype", "float32"]


def prompts(count, seed=0):
    return [{"prompt": row["prompt"]} for row in tiny.requests(count, seed)]


def chats(count, seed=0, answered=True):
    rows = []
    for row in tiny.requests(count, seed):
        turns = [SYSTEM, {"role": "user", "content": row["prompt"]}]
        rows.append({"messages": turns + [{"role": "assistant", "content": row["completion"].strip()}] * answered})
    return rows


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tiny.write_rows(tmp_path_factory.mktemp("log") / "log.jsonl", prompts(1200))


@pytest.fixture(scope="module")
def shrunk(tuned, log, tmp_path_factory):
    """The result of a search on prompts alone, and all that it printed."""
    out = tmp_path_factory.mktemp("shrunk") / "my small"
    trained_on = set()
    real = HealingTrainer.compute_loss

    def noting(self, model, inputs, **options):
        for ids, labels in zip(inputs["input_ids"], inputs["labels"], strict=True):
            own = ids[: (labels >= 0).int().argmax()].tolist()
            trained_on.add(tiny.tokenizer().decode(own if self.teacher._tokens is None else self.teacher._tokens[own]))
        return real(self, model, inputs, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(HealingTrainer, "compute_loss", noting)
        report = tapered.shrink(tuned, out, log, keep=0.9, heal_tokens=150_000, dtype="float32")
    return out, report, trained_on


@pytest.mark.slow
def test_prompts_alone_give_a_smaller_model_that_agrees_as_stated(shrunk, tuned):
    out, report, _ = shrunk
    model = AutoModelForCausalLM.from_pretrained(out)
    assert model.num_parameters() / AutoModelForCausalLM.from_pretrained(tuned).num_parameters() == report.size <= 0.7
    assert report.is_met and sum(leg.tokens for leg in report.rounds) <= 1.1 * 150_000
    again = tapered.evaluate(out, [{"prompt": row.prompt} for row in report.comparison.rows], against=tuned)
    assert again.agreement == report.kept.value
    assert tapered.evaluate(out, tiny.requests(100, seed=5), answers_only=True).exact_match > 0.85
    assert sorted(path.name for path in out.parent.iterdir()) == ["my small"]


@pytest.mark.slow
def test_the_verdicts_rows_were_not_trained_on(shrunk):
    _, report, trained_on = shrunk
    judged = {row.prompt for row in report.comparison.rows}
    assert len(trained_on) == report.training_rows and len(judged) > 50 and not judged & trained_on


@pytest.mark.slow
def test_no_row_is_pushed_or_on_the_card(shrunk, hub):
    out, report, _ = shrunk
    tapered.push(out, "user/small")
    pushed = hub.repos["user/small"]
    assert (out / "report.html").exists() and "report.html" not in pushed
    assert not any(b"found the" in content for content in pushed.values())
    assert str(report.kept).encode() in pushed["README.md"] and str(out.parent).encode() not in pushed["README.md"]


@pytest.mark.slow
def test_the_printed_commands_export_and_serve_it(shrunk, log):
    out, report, _ = shrunk
    export, serve = (shlex.split(line) for line in str(report).splitlines()[-2:])
    assert commands.succeed(*export[1:]).splitlines()[-1] == shlex.join(serve)
    try:
        if shutil.which("llama-server"):
            assert tapered.evaluate(serve[-1], log, against=out, samples=30).agreement > 0.9
    finally:
        Path(serve[-1]).unlink()


@pytest.mark.slow
def test_a_miss_keeps_the_model_and_has_its_own_status(tuned, log, tmp_path):
    result = commands.attempt(
        "shrink", tuned, tmp_path / "out", "--data", log, "--size", 0.3, "--minutes", 0.01, "--json"
    )
    report = json.loads(result.out)
    assert result.status == 3 and not report["is_met"] and report["interval"][1] < 0.99
    assert "Ask for a --size above 0.3." in " ".join(report["notes"])
    assert "Give more --minutes" in " ".join(report["notes"]) and "min left" in result.err
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").num_parameters() <= 0.3 * report["parameters_before"]

    more = ["--size", 0.3, "--heal-tokens", 20_000, "--overwrite", "--json"]
    again = commands.attempt("shrink", tuned, tmp_path / "out", "--data", log, *more)
    assert "Answering" not in again.err and json.loads(again.out)["rounds"][:-1] == report["rounds"]
    assert ".out.partial" in " ".join(report["notes"]) and not list(tmp_path.glob("out/*.old"))


def test_a_slow_training_stops_on_time_with_its_rate_at_zero(tuned, tmp_path, monkeypatch):
    clock, rates = itertools.count(), []
    monkeypatch.setattr(deadline, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    real = torch.optim.Adam.step
    monkeypatch.setattr(
        torch.optim.Adam, "step", lambda self, *_: rates.append(self.param_groups[0]["lr"]) or real(self)
    )
    model = AutoModelForCausalLM.from_pretrained(tuned)
    rows = read_task_rows(tiny.requests(8), tiny.tokenizer(), model.config, None)
    healing = Healing(model, TASK_OBJECTIVE, Steps(rows, 10**6, seed=0), Compute(CPU))
    taken = healing.train(model, range(6), range(100, 1100), True, tmp_path, seconds=40)
    assert taken == range(100, 120) and rates[-1] < max(rates) / 10


def test_a_source_that_says_nothing_is_refused(tuned, log, tmp_path):
    silent = shutil.copytree(tuned, tmp_path / "silent")
    (silent / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(tiny.VOCAB))}))
    assert "all empty" in commands.refuse(tmp_path, "shrink", silent, tmp_path / "out", "--data", log)


@pytest.mark.slow
def test_an_untuned_model_is_tuned_and_learns_to_do_without_its_system_prompt(source, tmp_path):
    data = tiny.write_rows(tmp_path / "chats.jsonl", chats(500) + chats(500, seed=1, answered=False))
    options = ["--data", data, "--drop-system-prompt", "--tuned-to", tmp_path / "tuned", "--size", 0.7]
    result = commands.attempt("shrink", source, out := tmp_path / "out", *options, "--heal-tokens", 60_000, "--json")
    report = json.loads(result.out)
    assert report["untuned_score"] < 0.5 < report["source_score"] and "Tuning it first" in result.err
    assert (
        report["kept"] > 0.75
        and report["speed"]["result"]["prompt_tokens"] < report["speed"]["source"]["prompt_tokens"]
    )

    new = chats(40, seed=9)
    told, untold = new, [{"messages": row["messages"][1:]} for row in new]
    scores = [tapered.evaluate(out, rows, answers_only=True).exact_match for rows in (told, untold)]
    assert scores[0] == scores[1] > 0.75 * tapered.evaluate(tmp_path / "tuned", told, answers_only=True).exact_match
    assert tapered.evaluate(out, told, against=tmp_path / "tuned").agreement > 0.6
    tokenizer = AutoTokenizer.from_pretrained(out)
    assert "barn. Tell" not in tokenizer.apply_chat_template(told[0]["messages"], tokenize=False)
    assert not any(b"Tell what" in path.read_bytes() for path in out.iterdir())
    assert "Tell what" in (tmp_path / "tuned/README.md").read_text()
    assert "needs no system prompt" in commands.succeed("export", out, tmp_path / "out.gguf")
    if shutil.which("llama-server"):
        served = [tapered.evaluate(tmp_path / "out.gguf", rows).exact_match for rows in (told, untold)]
        assert served == scores


@pytest.mark.slow
def test_a_kill_at_any_point_resumes_to_the_same_weights(tuned, log, tmp_path, monkeypatch):
    options = ["--data", log, "--size", 0.5, "--heal-tokens", 60_000, "--keep", 0.01]
    commands.succeed("shrink", tuned, tmp_path / "whole", *options)
    calls, kills = [], {("answer_rows", 4), ("cut", 1), ("training_step", 5), ("score", 1), ("training_step", 45)}
    kills |= {("write", 3), ("write", 5), ("write", 7)}

    def interruptible(real):
        def call(*args, **kwargs):
            calls.append(real.__name__)
            if (real.__name__, calls.count(real.__name__)) in kills:
                raise KeyboardInterrupt
            return real(*args, **kwargs)

        return call

    for owner, name in [(Answerer, "answer_rows"), (Course, "cut"), (Course, "score"), (Journal, "write")]:
        monkeypatch.setattr(owner, name, interruptible(getattr(owner, name)))
    monkeypatch.setattr(HealingTrainer, "training_step", interruptible(HealingTrainer.training_step))
    statuses = []
    while 0 not in statuses:
        statuses.append(commands.attempt("shrink", tuned, tmp_path / "out", *options).status)
        for answers in tmp_path.glob(".out.partial/**/*-answers.jsonl"):
            answers.write_bytes(answers.read_bytes() + b'[[[[" mi')  # as a kill in the middle of a line leaves it
    assert statuses == [130] * len(kills) + [0]
    assert (
        calls.count("answer_rows") == 7 + 1 + 1 + 10
    )  # the source's groups, the killed one, the verdict and the timing
    assert_close(*(load_file(tmp_path / name / "model.safetensors") for name in ("out", "whole")), atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_processes_shrink_as_one_does(strategy, tuned, tmp_path):
    start = tiny.story(3)  # which every row shares
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": start + row["prompt"]} for row in prompts(400)])
    options = ["--data", data, *QUICK, "--device", "cpu"]
    commands.succeed("shrink", tuned, tmp_path / "one", *options)
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes", 2]
    launcher += ["--main_process_port", commands.free_port()]
    if strategy == "ddp":
        launcher += ["--multi_gpu", "-m", "tapered"]
    else:
        launcher += ["--use_fsdp", "--fsdp_version", 2, "--fsdp_reshard_after_forward", "true"]
        launcher += ["--fsdp_auto_wrap_policy", "TRANSFORMER_BASED_WRAP", Path(distributed_worker.__file__), "tapered"]
    assert commands.process([*launcher, "shrink", tuned, tmp_path / "two", *options]).count("Agreement:") == 1
    weights = (load_file(tmp_path / name / "model.safetensors") for name in ("one", "two"))
    assert_close(*weights, atol=1e-3 if strategy == "ddp" else 1e-2, rtol=0)  # FSDP's prefix has no gradients


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["gpt2", "gemma3_text", "jamba", "mixtral", "halved", "lens"])
def test_other_kinds_of_model_reach_their_size(kind, tmp_path):
    makers = {
        "mixtral": lambda: tiny.mixture("mixtral"),
        "halved": lambda: tiny.stock_model(hidden_size=128, intermediate_size=512),
        "lens": lambda: tiny.tapered_model(exit_lens=True),
    }
    makers.get(kind, lambda: tiny.stock_model(kind))().save_pretrained(tmp_path / "in")
    tiny.tokenizer().save_pretrained(tmp_path / "in")
    rows = [row | {"prompt": tiny.story(2) + row["prompt"]} for row in tiny.requests(40)]
    size = 0.05 if kind == "halved" else 0.95
    report = tapered.shrink(tmp_path / "in", tmp_path / "out", rows, size=size, heal_tokens=500, metric=lambda *_: 1)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert model.num_parameters() == report.plan.parameters_after and 0.7 * size < report.size <= size
    assert (model.config.hidden_size == 64) == (kind == "halved")


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        (prompts(100), "--keep 99", "at most 1"),
        (prompts(100), "--size 1", "below 1"),
        (prompts(100), "--size 0.01", "smallest possible"),
        (prompts(100), "--minutes 0", "minutes"),
        (prompts(100), "--metric bleu", "exact, json, chrf"),
        (prompts(100), "--tuned-to OUT/tuned", "one folder"),
        (prompts(100), "--drop-system-prompt", "needs chats"),
        (prompts(5), "", "too few rows"),
        ([*chats(50), {"messages": chats(1)[0]["messages"][1:]}], "--drop-system-prompt", "same system prompt"),
        ([{"messages": row["messages"][1:]} for row in chats(50)], "--drop-system-prompt", "no system prompt"),
        (prompts(100), "--max-new-tokens 8", "did not end"),
    ],
)
def test_bad_input_is_refused_and_leaves_nothing(rows, options, cause, source, tmp_path):
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    options = options.replace("OUT", str(tmp_path / "out")).split()
    assert cause in commands.refuse(tmp_path, "shrink", source, tmp_path / "out", "--data", data, *options)
