import json
import random
import re
import shutil
from pathlib import Path

import commands
import pytest
import tiny
import torch
from huggingface_hub import ModelCard
from transformers import AutoModelForCausalLM, AutoTokenizer

import tapered

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TEXT = "The cat's 12345 naïve\n  owls </s>"
FEW = "--data TEXT --max-tokens 2000 --seq-len 32"
LINES = [
    f"convert {FEW} --samples 4 --budget 0.8",
    f"convert {FEW} --samples 4 --schedule keep --heal-tokens 300",
    f"convert {FEW} --samples 4 --schedule keep --exit-lens",
    "convert --data ROWS --max-tokens 1500 --answers-only --size 0.93",
    "convert --schedule uniform --budget 1.25 --samples 2 --seq-len 16",
    "convert --schedule keep --depth-sampler uniform",
    f"train {FEW} --max_steps 2",
    f"train {FEW} --max_steps 2 --lora --depth-sampler log_uniform",
    "train --data ROWS --max-tokens 500 --answers-only --max_steps 2",
    "export",
    "export --depth LESS",
]


def history(folder):
    return json.loads((folder / "tapered_history.json").read_text())["steps"]


def card(folder):
    return ModelCard.load(folder / "README.md")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_any_chain_loads_tokenises_alike_and_names_every_step(source, text_file, rows_file, tmp_path, seed):
    rng, previous, layers = random.Random(seed), source, tiny.LAYERS
    first, lines = AutoTokenizer.from_pretrained(source), [LINES[2 * seed % len(LINES)], *rng.choices(LINES, k=3)]
    for number, line in enumerate(lines, 1):
        names = {"TEXT": text_file, "ROWS": rows_file, "LESS": layers - 1}
        command, *options = (names.get(word, word) for word in line.split())
        commands.succeed(command, previous, out := tmp_path / f"step{number}", *options)

        model, report = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
        ids = AutoTokenizer.from_pretrained(out)(TEXT).input_ids
        assert not any(report.values()) and model(torch.tensor([ids])).logits.isfinite().all()
        assert ids == first(TEXT).input_ids
        for name in ("tokenizer.json", "chat_template.jinja", "LICENSE"):
            assert (out / name).read_bytes() == (source / name).read_bytes()

        shown = re.findall(r"^tapered (.*)", card(out).text, re.MULTILINE)
        assert [line.split()[0] for line in shown] == [line.split()[0] for line in lines[:number]]
        assert all(
            set(re.findall(r"--[\w-]+", a.replace("_", "-"))) <= set(b.split())
            for a, b in zip(lines, shown, strict=False)
        )
        assert all(step["results"] in card(out).text for step in history(out)) and card(out).data.license == "mit"
        assert str(tmp_path.parent) not in card(out).content + json.dumps(history(out))
        previous, layers = out, model.config.num_hidden_layers


def test_a_lossless_step_keeps_the_cost_of_an_earlier_cut(source, text_file, tmp_path):
    cut = commands.succeed(
        "convert", source, tmp_path / "a", "--widths", "1,1,1,1,1,1", "--data", text_file, "--samples", 8
    )
    kept = commands.succeed("convert", tmp_path / "a", tmp_path / "b", "--schedule", "keep", "--dwa", "1x1")
    text = card(tmp_path / "b").text
    assert re.search("Perplexity: .*", cut)[0] in text and "lossless" not in text + kept
    assert text.startswith("\n# tiny-llama, shrunk, with DWA (39.9K parameters)")
    assert "Step 1 was the last to change" in text and "--heal-tokens" in cut and "--heal-tokens" not in text


def test_healing_at_equal_widths_is_not_lossless(source, tmp_path):
    (tmp_path / "other.txt").write_text("The hill found the barn. " * 300)
    options = ["--schedule", "keep", "--data", tmp_path / "other.txt", "--heal-tokens", 3000, "--seq-len", 32]
    printed = commands.succeed("convert", source, tmp_path / "out", *options, "--depth-sampler", "uniform")
    text = card(tmp_path / "out").text
    assert "healed" in printed and "lossless" not in printed + text and "same outputs" not in text
    assert "not yet trained" in text and "No early exit of this model was trained" in text


@pytest.mark.slow
@pytest.mark.parametrize("kind", [[], ["--lora"]])
def test_the_figure_is_that_of_the_weights_as_saved(source, text_file, tmp_path, kind):
    half, held = shutil.copytree(source, tmp_path / "half"), tmp_path / "held.txt"
    AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16).save_pretrained(half)
    held.write_text(tiny.story(5, seed=3))
    options = ["--data", text_file, "--eval-data", held, "--max_steps", 5, "--learning_rate", 5e-5, *kind]
    commands.succeed("train", half, tmp_path / "out", *options)
    saved = tapered.evaluate(tmp_path / "out", held).loss
    assert history(tmp_path / "out")[0]["figures"]["held_out_loss"] == pytest.approx(saved, abs=1e-6)


def test_the_base_model_is_the_right_one_or_none(hub, source, tmp_path):
    copy = shutil.copytree(source, tmp_path / "copy")
    (copy / "README.md").write_text("---\nlicense: cc-by-nc-4.0\nbase_model: user/grandparent\n---\n")
    hub.add("user/parent", copy)
    for name, out in (("user/parent", "a"), (tmp_path / "a", "b"), (copy, "c")):
        commands.succeed("convert", name, tmp_path / out, "--schedule", "keep")
    assert [card(tmp_path / out).data.base_model for out in "abc"] == ["user/parent", "user/parent", None]
    assert {card(tmp_path / out).data.license for out in "abc"} == {"cc-by-nc-4.0"}


def test_weights_that_changed_by_other_means_make_the_figures_stale(source, tmp_path):
    commands.succeed("convert", source, tmp_path / "a", "--schedule", "keep")
    tiny.tapered_model(dwa="none").save_pretrained(tmp_path / "a")
    commands.succeed("export", tmp_path / "a", tmp_path / "b")
    assert [step["command"] for step in history(tmp_path / "b")] == ["convert", "unknown", "export"]
    assert "not been recorded since step 2" in card(tmp_path / "b").text


def test_a_released_checkpoint_brings_the_step_on_its_card(tmp_path):
    old = shutil.copytree(Path(__file__).parents[1] / "checkpoints/v1-with-code/llama", tmp_path / "old")
    blocks = "## How it was made\n\n```text\ntapered convert /home/me/a b\n```\n\n## Results\n\n```text\n"
    (old / "README.md").write_text(f"# Old\n\n{blocks}Perplexity: 2.00 source -> 9.00 converted\nNext, heal it.\n```\n")
    commands.succeed("convert", old, tmp_path / "new", "--schedule", "keep")
    text = card(tmp_path / "new").text
    assert "9.00 converted" in text and "/home/me" not in text and "heal it" not in text and "lossless" not in text


def test_a_task_models_card_and_generate_know_that_it_bypasses_the_template(tuned):
    assert "apply_chat_template" not in card(tuned).text and "one task, that of rows.jsonl" in card(tuned).text
    with pytest.warns(UserWarning, match="--raw"):
        tapered.generate(tuned, "The barn found the cat", max_new_tokens=1)


def test_a_name_stays_text_in_the_card(source, tmp_path):
    odd = shutil.copytree(source, tmp_path / "<img src=x>[a](b)\n# c")
    commands.succeed("convert", odd, tmp_path / "out", "--schedule", "keep")
    assert card(tmp_path / "out").text.startswith("\n# \\<img src=x\\>\\[a\\](b) \\# c (")


def test_a_change_to_one_embedding_alone_is_noticed(source, tmp_path):
    commands.succeed("convert", source, tmp_path / "a", "--schedule", "keep")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "a")
    model.get_input_embeddings().weight.data[157, 3] += 0.5
    model.save_pretrained(tmp_path / "changed")
    shutil.copyfile(tmp_path / "changed/model.safetensors", tmp_path / "weights")
    (tmp_path / "weights").replace(tmp_path / "a/model.safetensors")
    commands.succeed("export", tmp_path / "a", tmp_path / "b")
    assert [step["command"] for step in history(tmp_path / "b")] == ["convert", "unknown", "export"]
