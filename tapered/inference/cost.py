"""The parameters and arithmetic that each depth uses, from the config alone."""

from dataclasses import dataclass

from ..aliases import Model
from ..configuration.counting import count_parameters, empty_model

__all__ = ["Cost", "count_parameters", "depth_costs", "empty_model"]


@dataclass(frozen=True)
class Cost:
    parameters: int
    flops_per_token: int  # two for each weight that multiplies; attention scores depend on length and are left out


def depth_costs(model: Model) -> list[Cost]:
    """The cost of each exit, for depths 1 to L."""
    body, config = model.base_model, model.config
    layers = body.decoder_layers
    extras = [module for module in (body.dwa, body.lens) if module is not None]
    parameters = count_parameters(model) - sum(map(count_parameters, [layers, *extras]))
    multiplies = model.get_output_embeddings().weight.numel()
    costs = []
    for depth, layer in enumerate(layers, 1):
        averaged = len(body.dwa.sources(depth)) if body.dwa is not None and depth in body.dwa.spans else 0
        parameters += count_parameters(layer) + averaged
        multiplies += sum(p.numel() for p in layer.parameters() if p.ndim == 2) + averaged * config.hidden_size
        lens = config.hidden_size**2 if body.lens is not None and depth < len(layers) else 0
        costs.append(Cost(parameters + lens, 2 * (multiplies + lens)))
    return costs
