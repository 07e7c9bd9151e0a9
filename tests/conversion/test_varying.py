"""New rows for a task whose answers copy from their prompts. Each must be as true as the rows that it is made from."""

import random
import re

import numpy as np
import pytest
import tiny
import torch

import tapered
from tapered.conversion.corpora import varying as varying_module
from tapered.conversion.corpora.varying import Variations
from tapered.conversion.healing.steps import Steps
from tapered.data import read_task_rows

ANIMALS = ["cat", "dog", "snowy owl", "cow"]
NAMES = [first + last for first in ("Zo", "Qui", "Xan", "Vel") for last in ("rbek", "mira", "thu", "dox", "pel")]


def varying(pairs):
    rows = [{"prompt": prompt, "completion": answer} for prompt, answer in pairs]
    return Variations(read_task_rows(rows, tiny.tokenizer(), tiny.stock_config(), None), tiny.tokenizer(), 128)


def variations_of(pairs, index=0):
    """The prompts and answers that many draws make of one row."""
    tokenizer, variations = tiny.tokenizer(), varying(pairs)
    made = set()
    for seed in range(60):
        row = variations.of(index, np.random.default_rng(seed))
        if row is not None:
            prompt, answer = row["input_ids"][row["labels"] < 0], row["input_ids"][row["labels"] >= 0]
            assert answer[-1] == tokenizer.eos_token_id
            made.add((tokenizer.decode(prompt), tokenizer.decode(answer[:-1])))
    return made


def test_what_is_copied_is_exchanged_and_nothing_else():
    rng, places = random.Random(0), ["barn", "old mill", "hill"]
    draws = [(rng.choice(ANIMALS), rng.choice(places)) for _ in range(20)]
    made = variations_of([(f"Send the {a} to the {p}\n", f'Move(who="{a}", to="{p}")') for a, p in draws])
    assert len(made) > 8
    for prompt, answer in made:
        animal, place = re.fullmatch(r"Send the (.+) to the (.+)\n", prompt).groups()
        assert answer == f'Move(who="{animal}", to="{place}")' and animal in ANIMALS and place in places


def test_an_answer_that_follows_from_the_copied_word_is_left_alone():
    assert not variations_of([(f"What does a {a} eat?\n", f"A {a} eats {len(a) * a[0]}") for a in ANIMALS])


def test_a_class_that_follows_the_copy_stays_true():
    kinds = dict.fromkeys(["cat", "dog", "cow"], "mammal") | dict.fromkeys(["owl", "hen", "crow"], "bird")
    made = variations_of([(f"I saw a {name}\n", f'{{"animal": "{name}", "kind": "{kinds[name]}"}}') for name in kinds])
    assert {answer for _, answer in made} == {
        f'{{"animal": "{name}", "kind": "mammal"}}' for name in ("cat", "dog", "cow")
    }


def test_answers_that_are_nothing_but_rare_words_are_varied():
    pairs = zip(NAMES[:10], NAMES[10:], strict=True)
    made = variations_of([(f"Then {one} met {other} there\n", f"{one}, {other}") for one, other in pairs])
    assert len(made) > 30
    for prompt, answer in made:
        assert answer == ", ".join(re.fullmatch(r"Then (\w+) met (\w+) there\n", prompt).groups())


def test_a_class_whose_name_is_in_the_prompt_is_no_copy():
    topics = ["weather", "music", "sport"]
    assert not variations_of([(f"Tell {name} about {topic}\n", topic) for name in NAMES for topic in topics])


def test_a_choice_among_the_words_of_a_prompt_is_no_copy():
    moods = {"glad": "I love it", "sad": "It broke", "calm": "It came"}
    rows = [(f"glad, sad or calm? {name}: {moods[mood]}\n", f"mood: {mood}") for name in NAMES for mood in moods]
    assert not varying(rows).rows
    rng = random.Random(0)
    draws = [rng.sample(range(1000), 3) for _ in range(300)]
    assert not varying([(f"Largest of {a}, {b}, {c}?\n", str(max(a, b, c))) for a, b, c in draws]).rows


@pytest.mark.parametrize(
    ("prompt", "cities"),
    [("कल {} में\n", ["दिल्ली", "पुणे", "पटना", "आगरा"]), ("明日{}的天气\n", ["北京", "上海", "巴黎", "伦敦"])],
)
def test_words_stay_whole_in_other_scripts(prompt, cities):
    pairs = [(prompt.format(city), f'{{"city": "{city}"}}') for city in cities]
    assert variations_of(pairs * 3) == set(pairs)


def test_variations_that_the_source_would_answer_otherwise_are_refused(monkeypatch):
    def count_true_sums(model, rows, prefix, device):
        sums = (re.findall(r"\d+", tiny.tokenizer().decode(row["input_ids"]))[-3:] for row in rows)
        return sum(int(a) + int(b) == int(total) for a, b, total in sums)

    monkeypatch.setattr(varying_module, "_count_right", count_true_sums)
    variations = varying([(f"Add {a} and {b}\n", f"{a} + {b} makes {a + b}") for a in range(9) for b in range(20, 29)])
    assert variations.rows and not variations.seem_true_to(None, torch.device("cpu"))


def test_a_row_counts_as_right_only_if_all_of_its_answer_is():
    model = tapered.convert(tiny.stock_model(), "keep")
    rows = []
    for prompt in ([5, 6, 7], [8, 9], [10, 11, 12, 13]):
        ids = model.generate(torch.tensor([prompt]), max_new_tokens=3, do_sample=False)[0].clone()
        ids[-1] += len(prompt) == 2
        rows.append({"input_ids": ids, "labels": ids.masked_fill(torch.arange(len(ids)) < len(prompt), -100)})
    assert varying_module._count_right(model, rows, None, torch.device("cpu")) == 2


def test_a_step_gives_up_the_sources_states_only_as_often_as_its_rows_can_be_varied():
    pairs = [(f"Greet {name} now\n", f"Hello {name}") for name in NAMES]
    variations = varying(pairs + [(f"Is {number} all right?\n", "That is so") for number in range(380)])
    steps = Steps(variations.real_rows, 60_000, seed=0, vary=variations.of)
    later = range(len(steps.batches), steps.count)
    varied = [any(steps.row(step, position)["is_new"] for position in range(steps.size)) for step in later]
    assert 0 < np.mean(varied) < 0.1
