"""What a family says of its parts is checked against the stock model."""

import pytest
import tiny
import torch
from torch.testing import assert_close

import tapered
from tapered.families.abilities import can_lose_layers, can_shape_blocks
from tapered.families.configs import expert_layers, with_layers
from tapered.families.lookup import as_tapered_config

WITH_ATTENTION = sorted(name for name, family in tiny.FAMILIES.items() if family.attention)


def skipping(model, family, kept):
    for index, layer in enumerate(getattr(model.base_model, family.layers)):
        if index not in kept:
            layer.register_forward_hook(
                lambda _, args, output: (args[0], *output[1:]) if isinstance(output, tuple) else args[0]
            )
    return model


def shortened(model, family, kept):
    config = with_layers(model.config, kept)
    shorter = type(model)(type(config).from_dict(config.to_dict())).eval()
    shorter.load_state_dict(model.state_dict(), strict=False)
    for index, layer in zip(kept, getattr(shorter.base_model, family.layers), strict=True):
        layer.load_state_dict(getattr(model.base_model, family.layers)[index].state_dict())
    return shorter


def test_a_shortened_model_equals_its_source_with_the_other_layers_skipped(family, ids):
    stock, described, kept = tiny.stock_model(family), tiny.FAMILIES[family], [0, 3, 5]
    assert can_lose_layers(as_tapered_config(stock.config)) == (family not in ("jamba", "qwen3_5_text", "rwkv"))
    if can_lose_layers(as_tapered_config(stock.config)):
        assert_close(shortened(stock, described, kept)(ids).logits, skipping(stock, described, kept)(ids).logits)


def test_widths_follow_their_layers_and_what_goes_by_index_keeps_them_all():
    config = tapered.taper(tiny.stock_config(), widths=tiny.WIDTHS)
    assert with_layers(config, [0, 2, 5]).widths == [96, 64, 32]
    assert can_lose_layers(config)
    assert not can_lose_layers(tapered.taper(config, "keep", dwa="1x1"))
    assert not can_lose_layers(as_tapered_config(tiny.stock_config("gpt2", scale_attn_by_inverse_layer_idx=True)))


def test_expert_layers_are_those_that_route():
    config = tiny.mixture("deepseek_v3").config
    assert expert_layers(as_tapered_config(config)) == [1, 2, 3, 4, 5]
    assert expert_layers(as_tapered_config(tiny.stock_config())) == []


@pytest.mark.parametrize("name", WITH_ATTENTION)
@torch.no_grad()
def test_a_silenced_block_takes_its_norms_with_it_and_no_others(name, ids):
    family = tiny.FAMILIES[name]
    for block in (family.attention, family.mlp):
        stock = tiny.stock_model(name)
        layer = stock.base_model.layers[1]
        assert {*block.inputs, block.output} <= dict(getattr(layer, block.name).named_children()).keys()
        for parameter in layer.get_submodule(f"{block.name}.{block.output}").parameters():
            parameter.zero_()
        without_effect = set()
        for norm in (child for child, _ in layer.named_children() if "norm" in child):
            before = stock(ids).logits
            getattr(layer, norm).weight += 1
            if torch.equal(stock(ids).logits, before):
                without_effect.add(norm)
        assert without_effect == set(block.norms)


@pytest.mark.parametrize(
    ("name", "settings", "loses_layers", "shapes_blocks"),
    [
        ("phi", {}, True, True),
        ("glm4", {"head_dim": 8}, True, True),
        ("olmoe", tiny.MIXTURES["olmoe"], True, False),  # its norms span all heads
        ("deepseek_v3", tiny.MIXTURES["deepseek_v3"], False, False),  # its first layer is dense
        (
            "diffllama",
            {"num_key_value_heads": 4},
            False,
            False,
        ),  # a constant goes by the layer's index
    ],
)
def test_a_detected_family_may_lose_only_what_its_tiny_copy_can(name, settings, loses_layers, shapes_blocks):
    config = as_tapered_config(tiny.stock_config(name, **settings))
    assert (can_lose_layers(config), can_shape_blocks(config)) == (loses_layers, shapes_blocks)
