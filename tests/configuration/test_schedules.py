import math
import warnings

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from transformers import GPT2Config, GptOssConfig, LlamaConfig, T5Config

import tapered
from tapered.configuration.schedules import SCHEDULES, budget_total, schedule_widths

RATIOS = st.floats(0.05, 4)


@given(st.sampled_from(sorted(SCHEDULES)), st.integers(1, 90), st.integers(4, 900), RATIOS, RATIOS, st.floats(0.3, 3))
def test_widths_are_monotonic_multiples_with_the_nearest_sum(schedule, layers, units, start, end, budget):
    source = [16 * units] * layers
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        widths = schedule_widths(source, schedule, start, end, budget, reverse=False)
        assert schedule_widths(source, schedule, start, end, budget, reverse=True) == widths[::-1]
    assert all(width >= 16 and width % 16 == 0 for width in widths)
    assert widths == sorted(widths, reverse=start >= end)
    assert abs(sum(widths) - budget * sum(source)) <= 8.001
    assert bool(caught) == (sum(widths) != round(budget * sum(source)))


@pytest.mark.parametrize(
    ("schedule", "formula"),
    [
        ("cosine", lambda t: 768 + 1536 * (1 + math.cos(math.pi * t)) / 2),
        ("linear", lambda t: 2304 - 1536 * t),
        ("sigmoid", lambda t: {0: 2304, 1: 768}.get(t, 768 + 1536 / (1 + math.exp(10 * (t - 0.5))))),
        ("exponential", lambda t: 46080 * 3**-t / sum(3 ** (-i / 29) for i in range(30))),
        ("uniform", lambda t: 1536),
    ],
)
def test_widths_follow_the_formula(schedule, formula):
    widths = tapered.taper(LlamaConfig(num_hidden_layers=30, intermediate_size=1536), schedule).intermediate_size
    assert sum(widths) == 46080
    assert widths == pytest.approx([formula(i / 29) for i in range(30)], abs=16)


def test_taper_leaves_its_argument_alone_and_keeps_what_is_not_named():
    stock = GPT2Config()
    before = stock.to_dict()
    once = tapered.taper(stock, dwa="4x5", depth_sampler=(3, 6))
    twice = tapered.taper(once, "uniform", budget=0.5)
    assert stock.to_dict() == before and sum(once.intermediate_size) == 12 * 3072
    assert (twice.intermediate_size, twice.dwa_period, twice.depth_sampler) == ([1536] * 12, 5, [3, 6])
    assert tapered.taper(once, dwa="none").dwa_period is None


def test_the_uniform_control_keeps_a_width_that_is_no_multiple_of_16():
    assert tapered.taper(tiny.stock_config(intermediate_size=50), "uniform").intermediate_size == [50] * 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"widths": [16, 16]}, "2 widths for 6 layers"),
        ({"widths": [16] * 5 + [-1]}, "layer 5 is -1"),
        ({"widths": [16.5] * 6}, "whole number"),
        ({"widths": [16] * 6, "budget": 0.5}, "outright"),
        ({"budget": 0.01}, "at least 0.25"),
        ({"budget": math.nan}, "finite"),
        ({"budget": 1e300}, "ratio from"),
        ({"start": -1}, "start is -1"),
        ({"schedule": "wavy"}, "cosine, linear"),
        ({"dwa": "0x5"}, "DILATIONxPERIOD"),
        ({"dwa": "4"}, "DILATIONxPERIOD"),
        ({"depth_sampler": [7]}, "from 1 to 6"),
        ({"depth_sampler": []}, "list of depths"),
        ({"depth_sampler": "often"}, "log_uniform"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(tapered.TaperedError, match=message):
        tapered.taper(tiny.stock_config(), **options)


@pytest.mark.parametrize(
    ("config", "message"),
    [(T5Config(), "no causal language model.*`tapered families`"), (GptOssConfig(), "its experts are not stored as")],
)
def test_other_families_are_refused(config, message):
    with pytest.raises(tapered.TaperedError, match=message):
        tapered.taper(config)


@pytest.mark.filterwarnings("error")
def test_a_budget_that_is_exact_to_the_neuron_does_not_warn():
    assert budget_total([3072] * 12, 0.832465) == 30688
