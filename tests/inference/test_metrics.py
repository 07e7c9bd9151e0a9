import numpy as np
import pytest
import sacrebleu
from scipy.stats import binomtest

from tapered import TaperedError
from tapered.inference.intervals import Share
from tapered.inference.metrics import Metric


@pytest.mark.parametrize(
    ("answer", "expected", "score"),
    [
        ('{"a": 1, "b": [2.50]}', ' {"b":[2.5],"a":1.0}\n', 1),
        ('{"a": "\\u00e9"}', '{"a": "é"}', 1),
        ('{"a": 1}', '{"a": true}', 0),
        ('{"a": 0}', '{"a": false}', 0),
        ('{"a": 1}', '{"a": "1"}', 0),
        ('{"a": 1}', '{"a": [1]}', 0),
        ('{"a": null}', "{}", 0),
        ("[1, 2]", "[2, 1]", 0),
        ("9007199254740993", "9007199254740992.0", 0),
        ('{"a": 1} and more', '{"a": 1}', 0),
        ("no JSON", "no JSON", 1),
        pytest.param("[" * 5000, "[]", 0, id="deep"),
    ],
)
def test_json_is_compared_by_value(answer, expected, score):
    assert Metric("JSON").of_row([answer], [expected]) == score


def test_chrf_is_sacrebleus():
    answer, expected = "The cat sat on a mat.", "The cat is on the mat."
    assert (
        Metric("chrf").of_row([answer], [expected]) == sacrebleu.CHRF().sentence_score(answer, [expected]).score / 100
    )
    assert Metric("chrf").of_row([""], [" "]) == 1


def test_a_users_function_is_found_in_the_current_folder_and_checked(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "def starts(answer, expected): return answer.startswith(expected)\n"
    (tmp_path / "my_scores.py").write_text(code + "def big(a, b): return 100\ndef fails(a, b): return int(a)\n")
    metric = Metric("my_scores:starts")
    assert [metric.of_row(["abc"], ["a"]), metric.of_row(["abc", "a"], ["a", "abc"])] == [1, 0]
    faults = {"my_scores:big": "from 0 to 1", "my_scores:fails": "ValueError", "my_scores:x": "no function x"}
    for name, cause in (faults | {"nowhere:x": "current folder", "bleu": "exact, json, chrf"}).items():
        with pytest.raises(TaperedError, match=cause):
            Metric(name).of_row(["a"], ["b"])


@pytest.mark.parametrize(("right", "rows"), [(0, 10), (97, 100), (600, 600), (1, 3)])
def test_a_means_interval_is_wilsons(right, rows):
    estimate = Share([1] * right + [0] * (rows - right)).estimate()
    expected = binomtest(right, rows).proportion_ci(method="wilson")
    assert (estimate.low, estimate.high) == pytest.approx(tuple(expected), abs=1e-4)


@pytest.mark.parametrize(
    ("rows", "lost", "gained"), [(50, 0.02, 0), (100, 0.05, 0.05), (500, 0.08, 0.2), (2000, 0.01, 0)]
)
def test_a_shares_interval_holds_the_truth_nineteen_times_in_twenty(rows, lost, gained):
    random = np.random.default_rng(0)
    truth = (0.8 * (1 - lost) + 0.2 * gained) / 0.8
    holds = []
    for _ in range(1000):
        before = random.random(rows) < 0.8
        after = np.where(before, random.random(rows) >= lost, random.random(rows) < gained)
        estimate = Share(after.astype(float), before.astype(float)).estimate()
        holds.append(estimate.low <= truth <= estimate.high)
    assert 0.93 < np.mean(holds) <= (0.98 if rows >= 500 else 1)


def test_the_rows_that_it_asks_for_are_the_fewest_that_would_tell():
    needed = Share([1.0] * 50).rows_to_decide(0.99)
    assert Share([1.0] * needed).estimate().low >= 0.99 > Share([1.0] * (needed - 1)).estimate().low
    assert Share([1.0] * 99 + [0.0]).rows_to_decide(0.99) is None
