"""The check's own guards. `.ci/run` also runs all of it, at a tiny size."""

import json

import pytest

from benchmarks.gpu.__main__ import main
from benchmarks.gpu.parts import targets

TINY = ["--tiny", "--device", "cpu"]


def test_targets_are_held_to_compiled_times_alone():
    eager = {"task": "prefill", "arm": "DWA 4x5", "over_stock": 1.05}
    rows = [eager, eager | {"graph_breaks": 0}, eager | {"arm": "DWA 1x1", "graph_breaks": 2}]
    found = targets({"timings": rows, "conversion": {"seconds": 601, "gpu_gib": 9}})
    assert [target["met"] for target in found] == [True, False, False, True, False, True]


def test_a_late_part_is_stopped_and_recorded(tmp_path):
    assert main(["conversion", *TINY, "--minutes", "0.001", "--out", str(tmp_path / "gpu.json")]) == 1
    assert "Raise --minutes" in json.loads((tmp_path / "gpu.json").read_text())["conversion"]["error"]


@pytest.mark.parametrize("held", ["notes", '{"mine": 1}', '{"eager": {"hardware": "another", "size": "tiny"}}'])
def test_another_file_is_not_written_over(tmp_path, capsys, held):
    (file := tmp_path / "gpu.json").write_text(held)
    with pytest.raises(SystemExit):
        main([*TINY, "--out", str(file)])
    assert "another --out" in capsys.readouterr().err and file.read_text() == held
