"""Attention of many short rows to one prefix, with no copy of its keys for each row."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..aliases import Config
from ..global_effects import register_attention

_NAME = "tapered_after_prefix"
_MOST_KEPT_SCORES = 2**23  # of one layer. More are computed again in the backward pass, to save memory


@contextlib.contextmanager
def attending_to_prefix(config: Config) -> Iterator[None]:
    """Within it, a call needs the layers of the prefix's cache as `prefix_layers`, and the positions that follow."""
    usual = config._attn_implementation
    config._attn_implementation = _NAME
    try:
        yield
    finally:
        config._attn_implementation = usual


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    prefix_layers: Sequence[Any],
    scaling: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """The tensors are `(rows, heads, tokens, width)`. Rows are padded at their ends, so they need no mask."""
    prefix = prefix_layers[module.layer_idx]
    query = query * (query.shape[-1] ** -0.5 if scaling is None else scaling)
    is_large = query.shape[:-1].numel() * prefix.keys.shape[2] > _MOST_KEPT_SCORES
    attend = functools.partial(checkpoint, _attend, use_reentrant=False) if is_large else _attend
    return attend(query, key, value, prefix.keys[0], prefix.values[0]), None


def _attend(query: Tensor, key: Tensor, value: Tensor, prefix_keys: Tensor, prefix_values: Tensor) -> Tensor:
    """The queries of all rows that share a key-value head meet the prefix in one product."""
    rows, heads, tokens, width = query.shape
    kv_heads, prefix_length, _ = prefix_keys.shape
    group = heads // kv_heads
    queries = query.reshape(rows, kv_heads, group * tokens, width).transpose(0, 1).contiguous()

    is_ahead = torch.ones(tokens, tokens, dtype=torch.bool, device=query.device).triu(1).repeat(group, 1)
    own_scores = (queries @ key.transpose(0, 1).mT).masked_fill(is_ahead, -torch.inf)
    prefix_scores = queries.flatten(1, 2) @ prefix_keys.mT
    weights = torch.cat([prefix_scores, own_scores.flatten(1, 2)], dim=-1).softmax(-1)
    prefix_weights, own_weights = weights.split([prefix_length, tokens], dim=-1)

    from_own = own_weights.reshape_as(own_scores) @ value.transpose(0, 1)
    mixed = from_own + (prefix_weights @ prefix_values).view_as(from_own)
    return mixed.transpose(0, 1).reshape(rows, heads, tokens, -1).transpose(1, 2).contiguous()


register_attention(_NAME, _attention)
