"""Saves a tiny checkpoint of each kind with a release, and records what it computes, for tests/release to load.

Run it once for each release, with the release's source first on the path:

    PYTHONPATH=RELEASE python scripts/save_release_checkpoints.py tests/checkpoints/COMMIT
"""

import argparse
import contextlib
import importlib
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel

import tapered

CHECKPOINTS = Path(__file__).resolve().parents[1] / "tests/checkpoints"
VOCABULARY = 32
PICTURE_TOKEN = 31
WIDTHS = [24, 16, 8]
NEW_TOKENS = 6


def decoder_config(model_type: str, **fields: int) -> PreTrainedConfig:
    """A stock decoder's config, as small as it can be. With no end token, generation has a fixed length."""
    return AutoConfig.for_model(
        model_type,
        vocab_size=VOCABULARY,
        hidden_size=8,
        intermediate_size=16,
        num_hidden_layers=len(WIDTHS),
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=64,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=None,
        **fields,
    )


def multimodal_config() -> PreTrainedConfig:
    """LLaVA, in which a picture takes four tokens."""
    tower = {
        "model_type": "clip_vision_model",
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "image_size": 4,
        "patch_size": 2,
    }
    return AutoConfig.for_model(
        "llava",
        text_config=decoder_config("llama"),
        vision_config=tower,
        image_token_index=PICTURE_TOKEN,
        image_seq_length=4,
    )


def registered_config() -> PreTrainedConfig:
    """The config of a user's own architecture, whose module registers it."""
    sys.path.append(str(CHECKPOINTS))
    return importlib.import_module("lab.decoder").LabConfig(vocab_size=VOCABULARY, hidden_size=8)


def tokenizer() -> transformers.PreTrainedTokenizerFast:
    """Each token is a word that spells its id."""
    backend = Tokenizer(models.WordLevel({str(token): token for token in range(VOCABULARY)}, unk_token="0"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="0", bos_token="1", eos_token="2")


def random_model(stock: PreTrainedConfig, auto_class: type) -> PreTrainedModel:
    """Uneven widths, DWA and a lens. Every weight is moved from its start, so that a lost one changes the logits."""
    config = tapered.taper(stock, widths=WIDTHS, dwa="1x1", depth_sampler="uniform")
    config.get_text_config().exit_lens = True
    model = auto_class.from_config(config).eval()
    for parameter in model.parameters():
        parameter += 0.3 * torch.randn_like(parameter)
    return model


def record(model: PreTrainedModel, inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The inputs, with the logits and the greedy tokens at each depth."""
    recorded = {f"inputs.{name}": tensor for name, tensor in inputs.items()}
    for depth in range(1, len(WIDTHS) + 1):
        recorded[f"logits.{depth}"] = model(**inputs, exit_depth=depth).logits.contiguous()
        recorded[f"tokens.{depth}"] = model.generate(**inputs, exit_depth=depth, max_new_tokens=NEW_TOKENS)
    return recorded


def save_with_history(model: PreTrainedModel, folder: Path) -> None:
    """Save it as a command does, with a tokenizer, a card and a history, which then name only relative paths."""
    with tempfile.TemporaryDirectory(dir=folder.parent) as work, contextlib.chdir(work):
        model.save_pretrained("source")
        tokenizer().save_pretrained("source")
        tapered.convert_checkpoint("source", folder.name, schedule="keep")
        Path(folder.name).rename(folder)


@torch.no_grad()
def main() -> None:
    """Save the five checkpoints."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder")
    out = parser.parse_args().folder.resolve()
    out.mkdir()
    torch.manual_seed(0)
    warnings.filterwarnings("ignore", "The exit at depth")

    text = {"input_ids": torch.tensor([[1, 7, 20, 9, 13, 4]])}
    picture = {"input_ids": torch.tensor([[1, *[PICTURE_TOKEN] * 4, 9, 13]]), "pixel_values": torch.randn(1, 3, 4, 4)}
    causal = transformers.AutoModelForCausalLM
    kinds = {
        "listed": (decoder_config("qwen3", head_dim=4, tie_word_embeddings=True), causal, text),
        "detected": (decoder_config("phi"), causal, text),
        "mixture": (decoder_config("mixtral", num_local_experts=3, num_experts_per_tok=2), causal, text),
        "multimodal": (multimodal_config(), transformers.AutoModelForImageTextToText, picture),
        "registered": (registered_config(), causal, text),
    }
    for kind, (stock, auto_class, inputs) in kinds.items():
        model = random_model(stock, auto_class)
        if kind == "listed":
            save_with_history(model, out / kind)
        else:
            model.save_pretrained(out / kind)
        save_file(record(model, inputs), out / f"{kind}.safetensors")


if __name__ == "__main__":
    main()
