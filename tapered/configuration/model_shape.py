"""A model's shape: which layers it has, and how many units of each kind are in each."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ..aliases import Config
from ..families.configs import with_layers


class Kind(enum.StrEnum):
    """A kind of unit that a model can lose."""

    MLP = "mlp"  # a neuron, or in a mixture one neuron of every routed expert
    ATTENTION = "attention"  # a key-value head with its query heads
    LAYERS = "layers"  # a whole layer
    VOCABULARY = "vocabulary"  # a token
    HIDDEN = "hidden"  # half of the residual stream


BLOCK_KINDS = (Kind.MLP, Kind.ATTENTION)  # those of which a layer has a block


@dataclass(frozen=True)
class LayerShape:
    """`source` is the layer's index in the model that it comes from. `counts` has the units in each of its blocks."""

    source: int
    counts: Mapping[Kind, int]


@dataclass(frozen=True)
class ModelShape:
    """A shape describes a model in terms of another one, its source, from which each of its layers comes."""

    layers: tuple[LayerShape, ...]

    @classmethod
    def of(cls, config: Config, sources: Sequence[int] | None = None) -> "ModelShape":
        """The shape that `config` has. Without `sources`, the model is its own source."""
        sources = range(config.num_hidden_layers) if sources is None else sources
        counts = {Kind.MLP: config.widths}
        if config.family.attention is not None:
            usual = [config.num_key_value_heads] * config.num_hidden_layers
            counts[Kind.ATTENTION] = config.kv_heads_per_layer or usual
        layers = []
        for index, source in enumerate(sources):
            layers.append(LayerShape(source, {kind: by_layer[index] for kind, by_layer in counts.items()}))
        return cls(tuple(layers))

    def __len__(self) -> int:
        return len(self.layers)

    @property
    def sources(self) -> list[int]:
        return [layer.source for layer in self.layers]

    @property
    def kinds(self) -> list[Kind]:
        """The kinds of unit that its blocks are made of."""
        return list(self.layers[0].counts)

    @property
    def widths(self) -> list[int]:
        return self.counts(Kind.MLP)

    def counts(self, kind: Kind) -> list[int]:
        """The units of this kind in each layer."""
        return [layer.counts[kind] for layer in self.layers]

    def with_counts(self, kind: Kind, counts: Sequence[int]) -> "ModelShape":
        """With these numbers of one kind of unit."""
        layers = [
            replace(layer, counts={**layer.counts, kind: count})
            for layer, count in zip(self.layers, counts, strict=True)
        ]
        return ModelShape(tuple(layers))

    def keeping(self, indices: Sequence[int]) -> "ModelShape":
        """Only the layers at these positions."""
        return ModelShape(tuple(self.layers[index] for index in indices))

    def within(self, source: "ModelShape") -> "ModelShape":
        """With no more units anywhere than the source has, so that it can be reached by removal alone."""
        limits = source.keeping(self.sources)
        shape = self
        for kind in self.kinds:
            shape = shape.with_counts(kind, list(map(min, self.counts(kind), limits.counts(kind))))
        return shape

    def config(self, source: Config) -> Config:
        """A copy of the source's config that has this shape."""
        config = with_layers(source, self.sources)
        config.intermediate_size = self.widths
        if Kind.ATTENTION in self.kinds:
            set_kv_heads(config, self.counts(Kind.ATTENTION))
        return config


def set_kv_heads(config: Config, kv_heads: Sequence[int]) -> None:
    """Heads that are all the stock config's need no list, and so no newer format."""
    is_usual = list(kv_heads) == [getattr(config, "num_key_value_heads", None)] * config.num_hidden_layers
    config.kv_heads_per_layer = None if is_usual else list(kv_heads)
