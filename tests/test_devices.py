"""What can be checked of other devices with tensors that only claim to be there."""

import torch
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode

from tapered.conversion.cutting import surgeon
from tapered.conversion.head import matrix_power


def test_on_mps_the_linear_algebra_runs_on_the_cpu():
    places = set()

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if "linalg" in function.__name__ or "cholesky" in function.__name__:
                places.add(args[0].device.type)
            return function(*args, **kwargs or {})

    with FakeTensorMode(), Watch():
        assert matrix_power(torch.empty(4, 4, device="mps"), 0.5, 0.1).device.type == "mps"
    assert places == {"cpu"} and all(hasattr(f, "__wrapped__") for f in (surgeon.damp, surgeon.refit))
