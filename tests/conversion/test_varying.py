"""New rows for a task whose answers copy from their prompts. Each must be as true as the rows that it is made from."""

import random
import re

import numpy as np
import tiny

from tapered.conversion.corpora.varying import Variations
from tapered.data import read_task_rows

ANIMALS = ["cat", "dog", "snowy owl", "cow"]
NAMES = [first + last for first in ("Zo", "Qui", "Xan", "Vel") for last in ("rbek", "mira", "thu", "dox", "pel")]


def variations_of(pairs, index=0):
    """The prompts and answers that many draws make of one row."""
    tokenizer = tiny.tokenizer()
    rows = [{"prompt": prompt, "completion": answer} for prompt, answer in pairs]
    variations = Variations(read_task_rows(rows, tokenizer, tiny.stock_config(), None), tokenizer, 128)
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
