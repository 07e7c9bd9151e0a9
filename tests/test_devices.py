"""What can be checked of other devices with tensors that only claim to be there."""

import pytest
import tiny
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

import tapered.analysis as analysis
from tapered.conversion.cutting import surgeon
from tapered.conversion.head import matrix_power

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
