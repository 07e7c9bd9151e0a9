"""The two models for transformers' common tests. common_tests.py copies this file in among them."""

import unittest
from typing import Any

import torch
import transformers

import tapered

from . import test_modeling_common as common
from .generation.test_utils import GenerationTesterMixin

KINDS = ("Model", "ForCausalLM", "ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering")


class Tiny:
    batch_size, seq_length, is_training = 3, 7, True
    hidden_size, num_attention_heads, num_hidden_layers, vocab_size = 32, 2, 2, 99

    def __init__(self, config_class: type) -> None:
        self.config_class = config_class

    def get_config(self) -> transformers.PreTrainedConfig:
        sizes = ("hidden_size", "num_attention_heads", "num_hidden_layers", "vocab_size")
        return self.config_class(**{name: getattr(self, name) for name in sizes}, intermediate_size=32, pad_token_id=0)

    def prepare_config_and_inputs_for_common(self) -> tuple[transformers.PreTrainedConfig, dict[str, Any]]:
        ids = torch.randint(1, self.vocab_size, (self.batch_size, self.seq_length))
        return self.get_config(), {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


class TestStock(common.ModelTesterMixin, GenerationTesterMixin, unittest.TestCase):
    all_model_classes = tuple(getattr(transformers, f"Llama{kind}") for kind in KINDS)

    def setUp(self) -> None:
        self.model_tester = Tiny(self.all_model_classes[0].config_class)


class TestTapered(TestStock):
    all_model_classes = tuple(getattr(tapered, f"TaperedLlama{kind}") for kind in KINDS)


# The tests tell what a class is for from these tables of names, and skip one that is in none.
TABLES = ("", "FOR_CAUSAL_LM_", "FOR_SEQUENCE_CLASSIFICATION_", "FOR_TOKEN_CLASSIFICATION_", "FOR_QUESTION_ANSWERING_")
for kind, table in zip(KINDS, TABLES, strict=True):
    getattr(common, f"MODEL_{table}MAPPING_NAMES")["tapered_llama"] = f"TaperedLlama{kind}"
