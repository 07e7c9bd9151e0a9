"""The search's decisions, on made-up learning curves."""

import math
from types import SimpleNamespace

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

import tapered
from tapered.data.requests import plain_requests
from tapered.shrinking import Options
from tapered.shrinking.journal import Leg
from tapered.shrinking.ladder import Ladder
from tapered.shrinking.search import Ending, Search, reach_of_healing
from tapered.shrinking.splitting import Split

RUNGS = [0.7, 0.5, 0.35, 0.25, 0.19, 0.15, 0.12, 0.09]


def searched(ceiling, keep=0.97, size=None, most_steps=math.inf, damage=0.03, largest=1.0):
    """A model of size s nears `ceiling(s)` as it heals. Returns the legs, the chosen one, and why it ended."""
    ladder = SimpleNamespace(options=Options(size=size), rungs=[rung for rung in RUNGS if rung >= (size or 0)])
    ladder.all_below = lambda rung, reached: Ladder.all_below(ladder, rung, reached)
    legs, healed, kept = [], [], set()
    search = Search(
        ladder,
        keep,
        reach_of_healing(keep, has_labels=True),
        100,
        lambda pace: most_steps - sum(leg.steps for leg in legs),
    )
    while isinstance(leg := search.next(legs), Leg):
        assert leg.parent is None or leg.parent in kept
        is_cut = leg.parent is None or legs[leg.parent].rung != leg.rung
        healed.append(leg.steps + (0 if is_cut else healed[leg.parent]))
        leg.size, leg.error = min(leg.rung, largest), 0.004
        leg.score = ceiling(leg.rung) - damage / leg.rung * 2 ** (-healed[-1] / 60)
        leg.loss = 1.05 - leg.score
        legs.append(leg)
        kept = {*kept, len(legs) - 1} & search.still_needed(legs)
        assert len(legs) < 60 and search.best(legs) in kept
    return legs, legs[search.best(legs)], leg


@given(st.sampled_from(RUNGS), st.sampled_from([0.5, 0.9, 0.96]), st.sampled_from([0.005, 0.03]))
def test_it_finds_the_smallest_size_that_can_pass_and_never_starts_again(smallest, below, damage):
    legs, best, ending = searched(lambda size: 1.0 if size >= smallest else below, damage=damage)
    assert (best.rung, ending) == (smallest, Ending.NO_GAIN) and best.score >= 0.97
    assert [leg.parent for leg in legs].count(None) == 1
    assert all(leg.rung <= legs[leg.parent].rung for leg in legs[1:])


def test_the_large_sizes_get_one_short_leg_each():
    legs, best, _ = searched(lambda size: 0.97 if size > 0.3 else 1.0 if size >= 0.15 else 0.8)
    assert best.rung == 0.15 and [leg.steps for leg in legs if leg.rung > 0.3] == [100] * 3


def test_after_a_long_healing_the_next_size_gets_one_as_long():
    legs, _, _ = searched(lambda size: 1.0, damage=0.1)
    later_cuts = [leg for leg in legs[1:] if legs[leg.parent].rung != leg.rung and legs[leg.parent].steps > 100]
    assert later_cuts and all(leg.steps == legs[leg.parent].steps for leg in later_cuts)


@pytest.mark.parametrize("size", [None, 0.12])
def test_sizes_that_trimming_alone_has_passed_are_not_healed(size):
    legs, _, _ = searched(lambda size: 1.0, size=size, largest=0.18)
    assert [leg.rung for leg in legs[:3]] == [0.7, 0.15, 0.12]


def test_one_unlucky_size_does_not_end_the_search():
    _, best, _ = searched(lambda size: {0.5: 0.972}.get(size, 1.0 if size >= 0.19 else 0.9))
    assert best.rung == 0.19


def test_if_none_passes_the_best_is_kept():
    legs, best, _ = searched(lambda size: 0.8 + size / 10)
    assert best.score == max(leg.score for leg in legs) and best.rung == 0.7


@given(st.integers(2, 5000), st.sampled_from([None, 0.15]))
def test_it_stays_within_its_limit_and_reaches_a_given_size(most_steps, size):
    legs, best, _ = searched(lambda _: 0.5 if size else 1.0, size=size, most_steps=most_steps)
    assert sum(leg.steps for leg in legs) <= most_steps and min(leg.steps for leg in legs) >= 1
    if size:
        assert best.rung == size and 2 * sum(leg.steps for leg in legs if leg.rung > size) <= most_steps


def test_the_ladder_of_a_real_shape(tmp_path):
    config = tiny.stock_config(hidden_size=576, intermediate_size=1536, layers=3, vocab_size=320)
    tiny.tokenizer().save_pretrained(tmp_path)
    files = tapered.checkpoint.repository.Repository(tmp_path)
    ladder = Ladder(Options(), tapered.taper(config, "keep"), tiny.tokenizer(), files)
    assert ladder.rungs[:7] == [0.7, 0.5, 0.35, 0.25, 0.19, 0.15, 0.12]
    assert ladder.vocabulary_rungs(0.19) == [0.35, 0.15] and ladder.all_below(0.35, size=0.2)[0] == 0.15


def split_of(labelled, unlabelled, held_out=None):
    rows = [{"prompt": f"p{index}", "completion": "a"} for index in range(labelled)]
    rows += [{"prompt": f"p{index}"} for index in range(labelled // 2, labelled + unlabelled)]
    rows += [row | {"prompt": f" {row['prompt'].upper()}"} for row in rows[::3]]
    return Split.of(plain_requests(tapered.Data.of(rows)), held_out)


@pytest.mark.parametrize(
    ("labelled", "unlabelled", "has_labels", "count"),
    [(4800, 0, True, 480), (0, 6000, False, 600), (600, 5000, True, 200), (90, 5000, False, 500), (20, 0, True, 4)],
)
def test_the_three_sets_have_no_prompt_in_common(labelled, unlabelled, has_labels, count):
    split = split_of(labelled, unlabelled)
    training, search, verdict = (
        {request.shown.strip().lower() for request in rows} for rows in (split.training, split.search, split.verdict)
    )
    assert (split.has_labels, len(search), len(verdict)) == (
        has_labels,
        count,
        count + (not has_labels) * labelled // 3,
    )
    assert len(training) + len(search) + len(verdict) == len(training | search | verdict) == labelled + unlabelled
    assert {request.is_labelled for request in split.search} == {has_labels}


def test_a_chat_that_is_logged_at_every_turn_gives_away_no_answer():
    rows = []
    for chat in range(100):
        turns = []
        for turn in range(3):
            turns += [
                {"role": "user", "content": f"q {chat} {turn}"},
                {"role": "assistant", "content": f"a {chat} {turn}"},
            ]
            rows += [
                {"messages": turns[:]},
                {"messages": [each | {"content": each["content"].upper() + "\n"} for each in turns]},
            ]
    split = Split.of(plain_requests(tapered.Data.of(rows)), None)
    seen = {turn["content"].strip().lower() for request in split.training for turn in request.record.content.turns}
    chats = [request.record.content for request in split.search + split.verdict]
    judged = [chat.turns[index]["content"].strip().lower() for chat in chats for index in chat.answers()]
    assert len(judged) == len(set(judged)) == 120 and seen and seen.isdisjoint(judged)
