"""`--cut`: attention, whole blocks and the vocabulary."""

import itertools
import json
import re
import shutil

import commands
import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

import tapered
from tapered.configuration.model_shape import Kind
from tapered.conversion.corpora.corpus import count_rows_with_tokens
from tapered.conversion.corpora.text import Text
from tapered.conversion.options import Options
from tapered.conversion.sizing.choosing import BlockOffer, LayerOffer
from tapered.conversion.sizing.even import choose_evenly
from tapered.devices import Compute
from tapered.export import gguf_architectures
from tapered.families.abilities import is_served_unpadded
from tapered.surgery.vocabulary import Vocabulary, with_tokens

pytestmark = pytest.mark.filterwarnings("ignore:.*calibration tokens are few")
SEEN = "The cat went to the barn"


@pytest.mark.slow
def test_a_model_with_every_kind_cut_answers_as_its_source_does(tuned, rows_file, tmp_path):
    options = ["--size", 0.45, "--cut", "all", "--multiple-of", 8, "--data", rows_file, "--answers-only"]
    report = json.loads(
        commands.succeed("convert", tuned, tmp_path / "out", *options, "--heal-tokens", 30000, "--json")
    )
    small, source = (AutoModelForCausalLM.from_pretrained(name) for name in (tmp_path / "out", tuned))
    assert 0.42 < small.num_parameters() / source.num_parameters() <= 0.45
    assert sum(small.config.kv_heads_per_layer) < 12 and small.config.vocab_size < tiny.VOCAB
    assert len(AutoTokenizer.from_pretrained(tmp_path / "out")) == small.config.vocab_size

    test = tiny.requests(100, seed=1)
    before, after = (tapered.evaluate(name, test, answers_only=True) for name in (tuned, tmp_path / "out"))
    assert after.exact_match >= 0.97 * before.exact_match > 0.8 and report["exact_match"]["healed"] > 0.8


@pytest.mark.slow
@pytest.mark.parametrize("cut", ["mlp", "attention", "layers", "vocabulary", "mlp,layers"])
def test_only_the_kinds_that_are_named_go(cut, source, text_file):
    size = 0.97 if cut == "vocabulary" else 0.87
    model = tapered.convert(source, size=size, cut=cut, data=text_file, samples=8, seq_len=32)
    config, plan = model.config, model.conversion_report.plan
    lost = {
        "mlp": min(config.widths) < 64,
        "attention": config.kv_heads_per_layer is not None,
        "layers": config.num_hidden_layers < 6,
        "vocabulary": config.vocab_size < tiny.VOCAB,
    }
    assert {kind for kind, is_lost in lost.items() if is_lost} <= set(cut.split(","))
    assert size - 0.13 < model.num_parameters() / plan.parameters_before <= size


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3_text", "phi3", "qwen2", "gpt2", "rwkv", "phi", "mixtral"])
def test_all_is_what_the_family_allows(family, ids, tmp_path):
    stock = tiny.mixture(family) if family == "mixtral" else tiny.stock_model(family, vocab_size=328)
    stock.save_pretrained(tmp_path / "in")
    tiny.tokenizer().save_pretrained(tmp_path / "in")
    can_cut = tapered.plan(tmp_path / "in").can_cut
    assert ("attention" in can_cut, "layers" in can_cut) == (family not in ("gpt2", "rwkv"), family != "rwkv")
    options = {"size": 0.85, "cut": "all", "multiple_of": 8, "samples": 4, "seq_len": 16, "heal_tokens": 100}
    tapered.convert_checkpoint(tmp_path / "in", tmp_path / "out", **options)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert model.num_parameters() <= 0.85 * stock.num_parameters() and model(ids % 200).logits.isfinite().all()


@pytest.mark.slow
def test_the_smallest_size_that_is_named_can_be_reached(source, text_file, tmp_path):
    options = ["--cut", "all", "--data", text_file, "--samples", 4, "--seq-len", 16]
    message = commands.refuse(tmp_path, "convert", source, tmp_path / "out", "--size", 0.01, *options)
    smallest = re.search(r"smallest possible with --cut \S+ is (0\.\d+)", message)[1]
    commands.succeed("convert", source, tmp_path / "out", "--size", smallest, *options)
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").config.num_hidden_layers == 1


@pytest.mark.parametrize(("cut", "offers_more"), [("mlp", True), ("all", False)])
def test_a_size_out_of_reach_offers_more_to_cut_only_if_there_is_more(cut, offers_more, source):
    with pytest.raises(tapered.TaperedError, match="smallest possible") as error:
        tapered.plan(source, size=0.001, cut=cut)
    assert ("let more be cut" in str(error.value)) == offers_more


def test_a_plan_does_not_pass_off_its_guess_of_heads_and_neurons_as_known(source):
    assert "Only the parameters and bytes are known" in str(tapered.plan(source, size=0.5, cut="all"))
    assert "Only the totals are known" in str(tapered.plan(source, size=0.9, cut="mlp"))


@pytest.mark.slow
@pytest.mark.parametrize(("size", "has_data"), [(0.45, True), (0.9, False)])
def test_a_cut_says_when_it_lacks_data_or_healing(size, has_data, source, text_file, capsys):
    tapered.convert(source, size=size, cut="all", data=text_file if has_data else None, samples=4, seq_len=16)
    said = capsys.readouterr().err
    assert ("With no --data" in said, "Add --heal-tokens" in said) == (not has_data, size < 0.5)


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("llama", "--cut all", "Give --size too"),
        ("llama", "--size 0.8 --cut heads", "Give all, or a list of: mlp, attention, layers, vocabulary"),
        ("llama", "--size 0.8 --cut all --schedule linear", "finds its own shape"),
        ("llama", "--size 0.8 --cut attention --schedule uniform", "Drop attention"),
        ("llama", "--size 0.8 --vary-rows", "Give --answers-only and --heal-tokens"),
        ("llama", "--size 0.8 --cut vocabulary", "cannot be trimmed"),
        ("gpt2", "--size 0.8 --cut attention", "cannot lose attention"),
    ],
)
def test_a_cut_that_cannot_be_made_is_refused(family, options, cause, tmp_path):
    tiny.stock_model(family).save_pretrained(tmp_path / "in")
    words = Tokenizer(models.WordLevel({str(token): token for token in range(99)}, unk_token="0"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="2").save_pretrained(tmp_path / "in")
    assert cause in commands.refuse(tmp_path, "convert", tmp_path / "in", tmp_path / "out", *options.split())


def trimmed(tokenizer):
    """The source's backend, the one trimmed to the tokens of `SEEN`, and the old id of each new token."""
    vocabulary = Vocabulary(json.loads(tokenizer.backend_tokenizer.to_str()))
    kept = sorted(vocabulary.choose(vocabulary.required(), tokenizer(SEEN).input_ids, count=9999))
    spec = vocabulary.trimmed({old: new for new, old in enumerate(kept)})
    return tokenizer.backend_tokenizer, Tokenizer.from_str(json.dumps(spec)), kept


TRIMMED = {"bytes": trimmed(tiny.tokenizer()), "sentencepiece": trimmed(tiny.sentencepiece_tokenizer())}


@pytest.mark.slow
@given(st.sampled_from(sorted(TRIMMED)), st.lists(st.text(max_size=4) | st.sampled_from(tiny.story(9).split())))
def test_a_trimmed_tokenizer_encodes_any_text_and_splits_its_own_as_before(kind, pieces):
    source, small, kept = TRIMMED[kind]
    assert small.get_vocab_size() == len(kept) < source.get_vocab_size() - 20
    assert [kept[token] for token in small.encode(SEEN).ids] == source.encode(SEEN).ids
    text = " ".join(pieces)
    assert small.decode(small.encode(text).ids) == source.decode(source.encode(text).ids)


@pytest.mark.parametrize(("family", "tied"), [("llama", True), ("llama", False), ("phi", False)])
def test_a_trimmed_model_gives_the_kept_tokens_their_logits(family, tied):
    model, kept = tapered.convert(tiny.stock_model(family, tie_word_embeddings=tied), "keep"), [0, 1, 2, 9, 40, 300]
    model.generation_config.eos_token_id = [2, 300]
    small, ids = with_tokens(model, kept), torch.tensor([[1, 5, 3, 4]])
    assert_close(small(ids).logits, model(torch.tensor(kept)[ids]).logits[..., kept])
    assert small.generation_config.eos_token_id == [2, 5]
    assert (small.lm_head.weight is small.get_input_embeddings().weight) == tied


@pytest.mark.slow
def test_tokens_that_move_are_renumbered_in_every_file(rows_file, tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<end>", "bos_token": "<start>", "pad_token": "<fill>"})
    tokenizer.add_bos_token = True
    ids = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad")}
    tiny.stock_model(vocab_size=len(tokenizer), **ids).save_pretrained(tmp_path / "in")
    tokenizer.save_pretrained(tmp_path / "in")
    shutil.copy(tmp_path / "in/tokenizer.json", tmp_path / "in/vocab.json")
    options = ["--size", 0.98, "--cut", "vocabulary", "--data", rows_file, "--answers-only"]
    commands.succeed("convert", tmp_path / "in", tmp_path / "out", *options)

    small, model = (
        AutoTokenizer.from_pretrained(tmp_path / "out"),
        AutoModelForCausalLM.from_pretrained(tmp_path / "out"),
    )
    for name, old in ids.items():
        assert getattr(small, name) == getattr(model.config, name) == getattr(model.generation_config, name) < old
    assert small.decode(small("naïve owls").input_ids) == "<start>naïve owls"
    assert small.chat_template == tokenizer.chat_template and not (tmp_path / "out/vocab.json").exists()


@pytest.mark.slow
def test_a_token_with_no_embedding_stays_beyond_the_trimmed_ones(rows_file, tmp_path):
    tokenizer = tiny.tokenizer()
    tiny.stock_model("gemma3_text", vocab_size=len(tokenizer)).save_pretrained(tmp_path / "in")
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image_soft_token>"]})
    tokenizer.save_pretrained(tmp_path / "in")
    options = {"size": 0.6, "cut": "all", "data": rows_file, "answers_only": True}
    count = tapered.convert_checkpoint(tmp_path / "in", tmp_path / "out", **options).plan.vocabulary_after
    small = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert small.convert_tokens_to_ids("<image_soft_token>") == count == len(small) - 1 < len(tokenizer) - 1


@pytest.mark.slow
def test_rows_that_fit_in_the_sources_tokens_are_whole_when_respelled(source, rows_file, tmp_path):
    row = {"prompt": "0123456789" * 3 + tiny.story(1)[:40], "completion": "the cat went to the barn"}
    length = len(tiny.tokenizer()(row["prompt"] + row["completion"]).input_ids) + 2
    options = {"cut": "all", "data": rows_file, "eval_data": [row], "answers_only": True, "seq_len": length}
    report = tapered.convert_checkpoint(source, tmp_path / "out", size=0.3, **options)
    assert len(report.tokenizer(row["prompt"] + row["completion"]).input_ids) > length
    assert len(report.matches["converted"]) == 1


@pytest.mark.parametrize(
    ("family", "fields"),
    [("smollm3", {}), ("gemma3_text", {"layer_types": ["sliding_attention", "full_attention"] * 4})],
)
def test_all_keeps_layers_that_runtimes_know_by_their_index(family, fields, tmp_path):
    tiny.stock_model(family, layers=8, **fields).save_pretrained(tmp_path)
    assert len(tapered.plan(tmp_path, size=0.3, cut="all").widths) == 8
    assert len(tapered.plan(tmp_path, size=0.3, cut="mlp,attention,layers,vocabulary").widths) < 8


@pytest.mark.slow
@pytest.mark.parametrize("size", [0.7, 0.35])
def test_a_uniform_cut_is_exported_with_no_padding(size, rows_file, tmp_path, capsys):
    stock = tiny.stock_model("phi3")
    stock.save_pretrained(tmp_path / "in")
    tiny.tokenizer().save_pretrained(tmp_path / "in")
    options = {"size": size, "cut": "all", "multiple_of": 8, "data": rows_file, "answers_only": True}
    tapered.convert_checkpoint(tmp_path / "in", tmp_path / "uneven", **options)
    assert "add --schedule uniform" in capsys.readouterr().err

    report = tapered.convert_checkpoint(
        tmp_path / "in", tmp_path / "out", schedule="uniform", heal_tokens=9000, **options
    )
    assert "padded" not in capsys.readouterr().err
    tapered.export(tmp_path / "out", tmp_path / "stock", format="transformers")
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "stock")
    assert exported.num_parameters() == report.plan.parameters_after
    assert size - 0.1 < exported.num_parameters() / stock.num_parameters() <= size


@given(st.integers(0, 999), st.integers(1, 300))
def test_the_even_choice_is_the_best_of_all_that_save_enough(seed, excess):
    harms = torch.rand(4, 6, generator=torch.Generator().manual_seed(seed)).sort().values.double()
    whole = [None, *(2 * harms[1:].sum(1)).tolist()]
    offers = [LayerOffer({Kind.MLP: BlockOffer(h, 10, 2)}, 100, w) for h, w in zip(harms, whole, strict=True)]
    choose_evenly(offers, excess)

    def outcome(width, gone):
        harm = sum(whole[index] if index in gone else harms[index, : 6 - width].sum().item() for index in range(4))
        return harm, sum(100 if index in gone else 10 * (6 - width) for index in range(4))

    subsets = [gone for count in range(4) for gone in itertools.combinations([1, 2, 3], count)]
    outcomes = [outcome(width, gone) for width in (2, 4, 6) for gone in subsets]
    (width,) = {offer.blocks[Kind.MLP].count for offer in offers}
    harm, saving = outcome(width, [index for index, offer in enumerate(offers) if offer.is_gone])
    assert saving >= excess and harm == pytest.approx(min(each for each, saved in outcomes if saved >= excess))


YARN = {"rope_type": "yarn", "factor": 2.0, "rope_theta": 1e4, "original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        *((family, {}) for family in ("llama", "qwen2", "phi3", "granite", "gpt_neox")),
        ("mistral", {"sliding_window": None}),
        ("qwen3", {"tie_word_embeddings": True}),
        ("qwen3", {"tie_word_embeddings": False}),
        ("qwen3", {"tie_word_embeddings": True, "rope_parameters": YARN}),
    ],
)
def test_the_models_said_to_be_served_unpadded_are_those_that_the_export_does_not_pad(family, fields):
    config = tapered.taper(tiny.stock_config(family, **fields))
    assert is_served_unpadded(config) == gguf_architectures.choose_architecture(config).has_widths


def test_a_repeated_row_does_not_make_its_tokens_common():
    rows = [{"input_ids": torch.tensor(ids)} for ids in ([1, 2, 2], [1, 3], [1, 3])]
    assert count_rows_with_tokens(rows, 5).tolist() == [0, 2, 1, 1, 0]


def test_a_respelled_window_is_scored_whole_even_if_it_outgrows_the_positions(text_file):
    tokenizer, model = tiny.tokenizer(), tapered.convert(tiny.stock_model(max_position_embeddings=32), "keep")
    model.lm_head.weight.data.zero_()  # so that every token costs the logarithm of the vocabulary's size
    spec = json.loads(tokenizer.backend_tokenizer.to_str())
    spec["model"]["merges"] = []
    in_bytes = PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(json.dumps(spec)))
    text = Text(Options(data=text_file, samples=4, seq_len=32), model.config, tokenizer, Compute.pick("cpu"))

    windows = [text.split.tokens.window(start, 32) for start in text.split.held_out_starts]
    characters = sum(len(tokenizer.decode(window[1:])) for window in windows)
    score = text.respelled(in_bytes).score(model)
    assert score.loss * score.tokens == pytest.approx(characters * np.log(tiny.VOCAB), rel=1e-4)
