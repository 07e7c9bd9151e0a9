"""One exit of a model as a model of its own, with no DWA and no lens."""

from ..aliases import Model
from ..checkpoint.loading import load_weights
from ..configuration.families import model_class
from ..configuration.sizes import with_layers
from ..errors import TaperedError


def cut(model: Model, depth: int) -> tuple[Model, list[str]]:
    """The first `depth` layers, with that exit's logits, and a note of everything that is left behind."""
    body, source = model.base_model, model.config
    layers, prefix = source.num_hidden_layers, model.base_model_prefix
    notes = [f"The {layers - depth} layers past depth {depth} are left out."] if depth < layers else []
    if body.dwa is not None:
        if any(body.dwa.offsets[slice(*span)].any() for at, span in body.dwa.spans.items() if at <= depth):
            raise TaperedError(
                "This model has trained DWA weights, and no other runtime can average over depth. "
                "Run it through transformers, or export a model trained without DWA."
            )
        notes.append("DWA is left out: up to this depth it is still the identity.")
    if source.depth_sampler is not None:
        notes.append("The depth sampler is left out: it only acts in training.")

    config = with_layers(source, range(depth))
    config.exit_lens = False
    config.dwa_dilation = config.dwa_period = config.exit_depth = config.depth_sampler = None

    gone = (
        f"{prefix}.dwa.",
        f"{prefix}.lens.",
        *(f"{prefix}.{source.family.layers}.{i}." for i in range(depth, layers)),
    )
    weights = {name: weight for name, weight in model.state_dict().items() if not name.startswith(gone)}
    if body.lens is not None and depth < layers:
        head = model.get_output_embeddings()
        name = next(f"{name}.weight" for name, module in model.named_modules() if module is head)
        weight = weights[name].float()
        weights[name] = (weight + weight @ body.lens.offsets[depth - 1].detach().float()).to(model.dtype)
        config.tie_word_embeddings = False
        untied = ", which no longer shares the embeddings' weights" if source.tie_word_embeddings else ""
        notes.append(f"This exit's lens is folded into the head{untied}.")
    if body.lens is not None:
        notes.append("The lenses of the other exits are left out.")
    return load_weights(model_class(config.family, "ForCausalLM"), config, weights, like=model), notes
