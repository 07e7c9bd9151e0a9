"""A wrong guess gives plausible numbers. So a detected family must pass these, on a tiny random copy of the model."""

import contextlib
import copy
import tempfile
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from ...aliases import Config, Model
from ...errors import TaperedError, first_line
from ...surgery.neurons import Experts, has_experts, neurons_of
from .layout import first, watch
from .miniature import VOCABULARY, Unfit

_TOLERANCE = 2e-4  # of the logits' size
HEAD_ADVICE = (
    "Put only the final norm between the last layer and the head. If it scales its logits by its config, give the hint "
    "scale_logits. Move a learned scale into the final norm."
)


@contextlib.contextmanager
def checking(claim: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except TaperedError:
        raise
    except Exception as error:  # a stock model can raise anything
        cause = (
            ""
            if isinstance(error, _Differs)
            else f" ({type(error).__name__}: {textwrap.shorten(first_line(error).rstrip('.'), 120)})"
        )
        raise Unfit(f"it fails the check that {claim}{cause}", advice) from error


class _Differs(Exception):
    pass


def expect_equal(ours: torch.Tensor, theirs: torch.Tensor) -> None:
    if ours.shape != theirs.shape or not (ours - theirs).abs().max() <= _TOLERANCE * theirs.abs().max():
        raise _Differs


def logits(model: nn.Module, ids: torch.Tensor, **options: Any) -> torch.Tensor:
    return model(input_ids=ids, use_cache=False, **options).logits


def expect_causal(model: nn.Module, ids: torch.Tensor) -> None:
    """Or else every loss that a command reports would be of a model that can read the answer."""
    expect_equal(logits(model, ids[:, :4]), logits(model, ids)[:, :4])


def holding(weights: PreTrainedModel, config: Config, **fields: Any) -> Model:
    """A tapered model with these weights, and random ones for any DWA."""
    config = copy.deepcopy(config)
    config.update(fields)
    model = config.family.tapered_class("ForCausalLM")(config).eval().requires_grad_(False)
    own = {name: torch.randn_like(p) * 0.2 for name, p in model.named_parameters() if name.endswith("dwa.offsets")}
    model.load_state_dict(weights.state_dict() | own)
    return model


class SelfCheck:
    def __init__(self, stock: PreTrainedModel, config: Config) -> None:
        self.stock, self.config, self.family = stock, config, config.family
        self.ids, self.depth = torch.randint(3, VOCABULARY, (2, 7)), config.num_hidden_layers - 1

    def run(self) -> None:
        checks: list[tuple[Callable[[], None], str, str]] = [
            (
                self.features_off,
                "with its features off it equals the stock model",
                "Make it repeatable in eval mode, with all of its weights in its state_dict.",
            ),
            (
                lambda: expect_causal(self.stock, self.ids),
                "no token sees a later one",
                "Mask the token mixer, and pad any convolution on the left only.",
            ),
            (
                self.widening,
                "widening is lossless",
                "Between the MLP's linear maps, treat each neuron alone: no norm, no weights and no stored width. "
                "Split a fused map into halves, not alternate rows.",
            ),
            (
                self.dwa,
                "DWA matches its formula",
                "Call each layer once, as a module, with the state first, and add the residual inside the layer.",
            ),
            (
                self.exit,
                "an exit equals a stock model cut there",
                "Loop over the list of layers itself, and use nothing of a layer but the state that it returns.",
            ),
            (
                self.exit_logits,
                "exit_logits agrees with that exit",
                HEAD_ADVICE,
            ),
            (
                self.cache,
                "cached decoding equals uncached",
                "Keep all that the token mixer remembers in the cache, or return no cache.",
            ),
            (
                self.layer_by_layer,
                "it can be run a layer at a time",
                "Give a layer nothing that depends on the tokens but the state from the layer before.",
            ),
            (
                self.saving,
                "it loads as it was saved",
                "Call self.post_init() last in each __init__, list tied weights in _tied_weights_keys, and make "
                "buffers persistent or fill them in _init_weights.",
            ),
        ]
        for check, claim, advice in checks:
            with checking(claim, advice):
                check()

    def layers(self, model: PreTrainedModel) -> nn.ModuleList:
        return getattr(model.base_model, self.family.layers)

    def features_off(self) -> None:
        self.expected, self.plain = logits(self.stock, self.ids), holding(self.stock, self.config)
        expect_equal(logits(self.plain, self.ids), self.expected)

    def widening(self) -> None:
        """With the neurons reversed too, which shows that each is whole where cutting takes it to be."""
        changed, widths = copy.deepcopy(self.stock), [w + 8 * (i + 1) for i, w in enumerate(self.config.widths)]
        for layer, width in zip(self.layers(changed), widths, strict=True):
            for neurons in neurons_of(layer, self.family.mlp):
                order = torch.arange(neurons.width).flip(0)
                outgoing = neurons.outgoing()
                neurons.keep(order, torch.cat([outgoing[:, order], outgoing[:, len(order) :]], dim=1))
                neurons.grow(width)
        self.wide = holding(changed, self.config, intermediate_size=widths)
        expect_equal(logits(self.wide, self.ids), self.expected)
        for layer in (layer for layer in self.layers(self.stock) if has_experts(layer, self.family.mlp)):
            experts, tokens = Experts(layer, self.family.mlp), 5 * torch.randn(3, self.config.hidden_size)
            routed = experts.stacked(tokens, torch.zeros(3, 1, dtype=torch.long), torch.ones(3, 1))
            expect_equal(experts.one(0).mlp(tokens), routed)

    def dwa(self) -> None:
        self.mixed = holding(self.wide, self.wide.config, dwa_dilation=1, dwa_period=1)
        weights, outputs = self.mixed.base_model.dwa.matrix(), list[torch.Tensor]()

        def average(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
            outputs.extend(
                [first(output)] if outputs else [args[0] if args else kwargs["hidden_states"], first(output)]
            )
            state = sum(weight * earlier for weight, earlier in zip(weights[len(outputs) - 1], outputs, strict=False))
            return state if torch.is_tensor(output) else (state, *output[1:])

        with contextlib.ExitStack() as hooks:
            for layer in self.layers(self.stock):
                hooks.enter_context(layer.register_forward_hook(average, with_kwargs=True))
            expect_equal(logits(self.mixed, self.ids), logits(self.stock, self.ids))

    def exit(self) -> None:
        cut = copy.deepcopy(self.stock)
        del self.layers(cut)[self.depth :]
        self.at_exit = logits(cut, self.ids)
        expect_equal(logits(self.plain, self.ids, exit_depth=self.depth), self.at_exit)

    def exit_logits(self) -> None:
        body = self.plain.base_model
        body(self.ids, depth_pass=(depth_pass := body.new_pass(keep=[self.depth])), use_cache=False)
        expect_equal(self.plain.exit_logits(depth_pass.states[self.depth], self.depth), self.at_exit)

    def cache(self) -> None:
        settings: dict[str, Any] = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "use_cache": True}
        settings |= {
            "attention_mask": torch.ones_like(self.ids),
            "output_logits": True,
            "return_dict_in_generate": True,
        }
        for depth in (self.depth, None):
            written = self.mixed.generate(self.ids, exit_depth=depth, **settings)
            whole = logits(self.mixed, written.sequences[:, :-1], exit_depth=depth)
            expect_equal(torch.stack(written.logits, dim=1), whole[:, -3:])

    def layer_by_layer(self) -> None:
        """As a conversion does it: with the arguments that the model gives its layers for other rows."""
        body = self.plain.base_model
        (one, _), (both, last) = (watch(body, ids, depth_pass=body.new_pass()) for ids in (self.ids.flip(1), self.ids))
        state = both[body.decoder_layers[0]][0][0]
        for layer in body.decoder_layers:
            state = first(layer(state, *one[layer][0][1:], **one[layer][1]))
        expect_equal(body.normalize(state, len(body.decoder_layers)), last)

    def saving(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            self.mixed.save_pretrained(folder)
            expect_equal(logits(type(self.mixed).from_pretrained(folder), self.ids), logits(self.mixed, self.ids))


def check_multimodal(stock_class: Any, tapered_class: Any, stock: PreTrainedModel, config: PreTrainedConfig) -> None:
    """`stock` is its text decoder with a head. The towers get no weights, as text does not pass through them."""
    ids, text = torch.randint(3, VOCABULARY, (2, 7)), config.text_config

    def around(cls: Any, config: PreTrainedConfig, inner: PreTrainedModel) -> PreTrainedModel:
        with torch.device("meta"):
            model = cls(config).eval()
        for module in model.modules():  # or the model would say that its device is meta
            for name, _ in list(module.named_parameters(recurse=False)):
                setattr(module, name, nn.Parameter(torch.zeros(1)))
        path = next(name for name, part in model.named_modules() if type(part) is type(inner.base_model))
        model.set_submodule(path, inner.base_model)
        model.set_output_embeddings(inner.get_output_embeddings())
        return model

    with checking("on text it equals its decoder alone"):
        expect_equal(logits(around(stock_class, config.to_stock(), stock), ids), logits(stock, ids))
    with checking("DWA and an exit reach its decoder"):
        inner, depth = holding(stock, text, dwa_dilation=1, dwa_period=1, depth_sampler=[1]), text.num_hidden_layers - 1
        model = around(tapered_class, config, inner)
        expect_equal(logits(model, ids, exit_depth=depth), logits(inner, ids, exit_depth=depth))
    with checking("it has the telescopic loss"):
        expect_equal(*(each.train()(input_ids=ids, labels=ids, use_cache=False).loss for each in (model, inner)))
