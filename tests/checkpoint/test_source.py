from collections import Counter

import commands
import pytest
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer


@pytest.mark.parametrize(
    "line",
    [
        "convert MODEL OUT --data TEXT --schedule measured --budget 0.75 --samples 4 --heal-tokens 500 --exit-lens",
        "train MODEL OUT --data TEXT --lora --max_steps 1",
        "eval MODEL --data TEXT --samples 2",
        "generate MODEL The --max-new-tokens 2",
        "export MODEL OUT",
        "analyze MODEL OUT --data TEXT --samples 16",
    ],
)
def test_a_command_opens_its_source_once(source, text_file, tmp_path, monkeypatch, line):
    opened = Counter()
    for auto in (AutoConfig, AutoModelForCausalLM, AutoTokenizer):

        def counted(name, *args, auto=auto, real=auto.from_pretrained, **kwargs):
            opened[auto.__name__] += str(name) == str(source)
            return real(name, *args, **kwargs)

        monkeypatch.setattr(auto, "from_pretrained", counted)
    paths = {"MODEL": source, "OUT": tmp_path / "out", "TEXT": text_file}
    commands.succeed(*(paths.get(word, word) for word in line.split()))
    assert opened == {"AutoConfig": 1, "AutoModelForCausalLM": 1, "AutoTokenizer": 1}
