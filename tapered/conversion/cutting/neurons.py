"""Where `Neurons` was released."""

from ...configuration.neurons import Neurons

__all__ = ["Neurons"]
