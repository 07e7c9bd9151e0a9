"""What can be checked of other devices with tensors that only claim to be there."""

import pytest
import tiny
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

import tapered.analysis as analysis
from tapered import devices
from tapered.conversion.corpora.task import TASK_OBJECTIVE
from tapered.conversion.cutting import surgeon
from tapered.conversion.head import matrix_power
from tapered.conversion.healing import teacher, training
from tapered.conversion.healing.steps import Steps
from tapered.conversion.streaming import working_copy
from tapered.data import read_task_rows
from tapered.inference.streaming import resident

MPS = torch.device("mps")


class Elsewhere(torch.Tensor):
    device = MPS


def here(value):
    return tree_map_only(Elsewhere, lambda tensor: tensor.as_subclass(torch.Tensor), value)


class TwoDevices(TorchFunctionMode):
    """Moves tensors to and from `Elsewhere`, and refuses what a second device would, or Apple's."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, leaves = getattr(function, "__name__", ""), tree_leaves((args, kwargs))
        if name in ("to", "cpu"):
            device, dtype, *_ = torch._C._nn._parse_to(*args[1:], **kwargs or {}) if name == "to" else ("cpu", None)
            device = next((given.device for given in args[1:] if torch.is_tensor(given)), device) or args[0].device
            moved = here(args[0]).to(dtype=dtype)
            return moved.as_subclass(Elsewhere) if device == MPS else moved
        kinds = {isinstance(leaf, Elsewhere) for leaf in leaves if torch.is_tensor(leaf) and leaf.ndim}
        assert len(kinds) < 2 or name == "copy_", f"{name} mixes devices"
        assert True not in kinds or not ("linalg" in name or "cholesky" in name), f"MPS has no {name}"
        return function(*args, **kwargs or {})


def test_on_mps_the_linear_algebra_runs_on_the_cpu():
    rows, outgoing = torch.randn(40, 8), torch.randn(3, 8)

    def cut(place):
        gram = (rows.T @ rows).to(place)
        order, _ = surgeon.removal_order(surgeon.damp(gram, 40), outgoing.to(place), 8, 2)
        return surgeon.refit(gram, outgoing.to(place), order)[1], matrix_power(gram, 0.5, 0.1)

    with TwoDevices():
        results = cut(MPS)
    assert all(isinstance(result, Elsewhere) for result in results)
    torch.testing.assert_close(here(results), cut("cpu"))


def test_analysis_takes_a_model_that_is_spread_over_devices():
    model = tiny.stock_model()
    examples = [analysis.Example(row[:6], row[6:]) for row in torch.randint(3, 300, (8, 9)).tolist()]

    def measures():
        states = analysis.collect_states(model, examples)
        return [
            analysis.exit_scores(model, states).loss,
            analysis.information_profile(model, states, "normed").information,
            analysis.mlp_slack(model, examples),
            analysis.novelty(model, examples)["block"],
            analysis.fit_residual_scales(model, examples, steps=1).scales,
            analysis.decoding_profile(model, examples, 2)[1].information,
        ]

    def moved(real):  # as accelerate's hooks do it: within `forward`
        return lambda *a, **k: tree_map_only(torch.Tensor, lambda x: x.to(MPS), real(*here(a), **here(k)))

    expected = measures()
    for module in (model.model.layers[-1], model.model.norm, model.lm_head):
        module.forward = moved(module.forward)
    with TwoDevices():
        assert measures() == [pytest.approx(values) for values in expected]


def test_weights_travel_in_their_stored_dtype_and_are_cast_on_arrival():
    sent = []

    class Watching(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if function is torch.Tensor.to:
                sent.append(result.dtype)
            return result

    layer = torch.nn.Linear(4, 4, bias=False, dtype=torch.bfloat16)
    with Watching():
        assert working_copy(layer, devices.Compute(devices.CPU)).weight.dtype == torch.float32
        with resident(layer, devices.CPU):
            assert layer.weight.dtype == torch.float32
    assert sent == [torch.bfloat16] * 3  # a working copy moves its parameters, and then the module for its buffers


def test_memory_that_torch_has_cached_is_free(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (10, 80))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 60)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 15)
    assert devices.free_memory(torch.device("cuda")) == 55


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": "1000\n", "memory.stat": "anon 300\nfile 600\n"},
        {"memory/memory.limit_in_bytes": "1000\n", "memory/memory.stat": "total_cache 600\ntotal_rss 300\n"},
    ],
)
def test_a_containers_limit_bounds_the_free_memory(files, tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "_CGROUP", tmp_path)
    (tmp_path / "memory.max").write_text("max\n")
    assert devices.free_memory(devices.CPU) > 10**6
    (tmp_path / "memory").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert devices.free_memory(devices.CPU) == 700


def test_the_processes_of_a_machine_share_one_budget_for_the_teachers_states(monkeypatch):
    rows = read_task_rows(tiny.requests(64), tiny.tokenizer(), tiny.stock_config(), None)
    model = tiny.tapered_model()
    monkeypatch.setattr(teacher, "free_memory", lambda device: 3200)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    healing = training.Healing(model, TASK_OBJECTIVE, Steps(rows, 10**5, seed=0), devices.Compute(devices.CPU))
    assert healing.teacher.room == 100
