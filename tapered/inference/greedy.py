"""Greedy generation, and the settings of a checkpoint that bear on it."""

from typing import Any

from transformers import GenerationConfig

# The arguments with which `generate` gives one greedy sequence a row, whatever the checkpoint's settings are.
GREEDY: dict[str, Any] = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "return_dict_in_generate": False,
    "max_length": None,
}
# The settings that change which token is taken even without sampling, each with the value at which it does not.
_SETTINGS_THAT_STEER = {
    "repetition_penalty": 1.0,
    "encoder_repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "guidance_scale": 1.0,
    "bad_words_ids": [],
    "sequence_bias": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "stop_strings": [],
    "forced_bos_token_id": None,
    "exponential_decay_length_penalty": None,
    "watermarking_config": None,
}


def stop_strings(settings: GenerationConfig) -> list[str]:
    """The texts at which generation stops."""
    strings = settings.stop_strings or []
    return [strings] if isinstance(strings, str) else strings


def steering_settings(settings: GenerationConfig) -> dict[str, object]:
    """Those of the settings that make greedy generation take another token than the likeliest, or stop sooner."""
    found = {name: getattr(settings, name, None) for name in _SETTINGS_THAT_STEER}
    return {name: value for name, value in found.items() if value not in (None, _SETTINGS_THAT_STEER[name])}
