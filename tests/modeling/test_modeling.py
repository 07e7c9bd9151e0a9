import copy
import inspect
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

import tapered

pytestmark = pytest.mark.filterwarnings("ignore:The exit at depth")


def same_weights(stock, **options):
    model = AutoModelForCausalLM.from_config(tapered.taper(stock.config, "uniform", **options)).eval()
    missing, unexpected = model.load_state_dict(stock.state_dict(), strict=False)
    assert not unexpected and all(".dwa." in name for name in missing)
    return model


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_with_all_features_off_the_logits_are_stock(family, ids, attention):
    if attention == "sdpa" and not tiny.FAMILIES[family].stock_model()._supports_sdpa:
        pytest.skip("the stock family has no SDPA")
    stock = tiny.stock_model(family, attn_implementation=attention)
    model, with_dwa = same_weights(stock), same_weights(stock, dwa="1x1")
    assert isinstance(model, type(stock)) and isinstance(model.base_model, type(stock.base_model))
    assert model.config._attn_implementation == attention
    assert torch.equal(model(ids).logits, stock(ids).logits)
    assert torch.equal(with_dwa(ids).logits, stock(ids).logits)


def test_an_exit_is_the_truncated_stock_model(family, ids):
    stock = tiny.stock_model(family)
    model = same_weights(stock)
    for depth in range(2 if family == "rwkv" else 1, tiny.LAYERS):  # a stock RWKV cannot have one layer
        short = tiny.stock_model(family, layers=depth)
        assert not short.load_state_dict(stock.state_dict(), strict=False).missing_keys
        assert torch.equal(model(ids, exit_depth=depth).logits, short(ids, use_cache=False).logits)


def test_each_layer_has_its_width(family):
    model = tiny.tapered_model(family)
    mlp = model.config.family.mlp
    outputs = [getattr(getattr(layer, mlp.name), mlp.output) for layer in model.base_model.decoder_layers]
    assert [output.weight.numel() // 32 for output in outputs] == tiny.WIDTHS


def test_weights_start_as_in_the_stock_family(family):
    config = tiny.stock_config(family, hidden_size=64)
    stock = dict(AutoModelForCausalLM.from_config(config).named_parameters())
    model = AutoModelForCausalLM.from_config(tapered.taper(config, dwa="1x1"))
    for name, parameter in model.named_parameters():
        if ".dwa." in name:
            assert torch.equal(model.base_model.dwa.matrix(), torch.eye(tiny.LAYERS + 1))
        elif parameter.numel() > 1000 and family != "rwkv":  # RWKV's scale depends on the width
            assert parameter.std().item() == pytest.approx(stock[name].std().item(), rel=0.15), name
        elif parameter.shape == stock[name].shape and stock[name].std() == 0:
            assert torch.equal(parameter, stock[name]), name


def test_hidden_states_are_what_the_exits_read(family, ids):
    model = tiny.tapered_model(family, exit_lens=True)
    outputs = model(ids, output_hidden_states=True)
    assert len(outputs.hidden_states) == tiny.LAYERS + 1
    for depth in range(1, tiny.LAYERS):
        early = model(ids, exit_depth=depth, output_hidden_states=True)
        assert len(early.hidden_states) == depth + 1
        assert_close(model.exit_logits(outputs.hidden_states[depth], depth), early.logits)
    assert_close(model.head_logits(outputs.hidden_states[-1]), outputs.logits)


def test_attentions_stop_at_the_exit(ids):
    model = tiny.tapered_model()
    model.set_attn_implementation("eager")
    full, early = (model(ids, exit_depth=depth, output_attentions=True).attentions for depth in (None, 2))
    assert len(full) == tiny.LAYERS
    assert_close(early, full[:2])


def test_layers_past_the_exit_do_no_work_and_fill_no_cache(ids):
    model = tiny.tapered_model()
    ran = []
    for layer in model.model.layers:
        layer.mlp.register_forward_hook(lambda *_, depth=layer.depth: ran.append(depth))
    _, cache = model(ids, exit_depth=2, use_cache=True, return_dict=False)
    assert ran == [1, 2]
    assert [cache.get_seq_length(index) for index in range(tiny.LAYERS)] == [12, 12, 0, 0, 0, 0]


@pytest.mark.parametrize(("family", "name"), [("gpt2", "past_key_values"), ("rwkv", "state")])
def test_a_shallow_cache_is_refused_at_a_deeper_exit(family, name, ids):
    model = tiny.tapered_model(family)
    _, cache = model(ids, exit_depth=2, use_cache=True, return_dict=False)
    with pytest.raises(ValueError, match="Keep one depth"):
        model(ids[:, :1], exit_depth=4, **{name: cache})


def test_the_config_sets_the_default_depth_and_a_call_overrides_it(ids):
    model = tiny.tapered_model()
    full, early = model(ids).logits, model(ids, exit_depth=3).logits
    model.config.exit_depth = 3
    assert torch.equal(model(ids).logits, early)
    assert torch.equal(model(ids, exit_depth=tiny.LAYERS).logits, full)


@pytest.mark.parametrize("depth", [0, 7, -1, 2.5, "3", True])
def test_a_bad_depth_is_refused(ids, depth):
    with pytest.raises(ValueError, match="from 1 to 6"):
        tiny.tapered_model()(ids, exit_depth=depth)


def test_threads_can_use_different_depths(ids):
    model = tiny.tapered_model()
    depths = list(range(1, tiny.LAYERS + 1)) * 5
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda depth: model(ids, exit_depth=depth).logits, depths))
    for depth, logits in zip(depths, results, strict=True):
        assert torch.equal(logits, model(ids, exit_depth=depth).logits)


def test_an_untrained_exit_warns_once(ids):
    model = tiny.tapered_model(depth_sampler=[4])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model(ids), model(ids, exit_depth=4), tiny.tapered_model(depth_sampler=None, exit_lens=True)(ids, exit_depth=2)
        assert not caught
        model(ids, exit_depth=2), model(ids, exit_depth=3)
    (warning,) = caught
    assert "--exit-lens" in str(warning.message) and "depth_sampler" in str(warning.message)


def test_forward_names_the_stock_parameters_in_its_own_code(family):
    model, stock = tiny.tapered_model(family), tiny.stock_model(family)
    for ours, theirs in ((model, stock), (model.base_model, stock.base_model)):
        code = type(ours).forward.__code__
        named = set(inspect.signature(theirs.forward).parameters) - {"kwargs", "output_router_logits", "return_dict"}
        assert named | {"exit_depth"} <= set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
        order = [name.replace("past_key_values", "cache") for name in inspect.signature(theirs.forward).parameters]
        assert list(code.co_varnames[1 : code.co_argcount])[:7] == order[: code.co_argcount - 1][:7]


def test_pickle_deepcopy_and_sharded_files_keep_the_model(family, ids, tmp_path):
    model = tiny.tapered_model(family, exit_lens=True)
    model.save_pretrained(tmp_path, max_shard_size="60KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    loaded, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    for twin in (loaded, pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert_close(twin(ids, exit_depth=4).logits, model(ids, exit_depth=4).logits)
    assert_close(AutoModel.from_pretrained(tmp_path)(ids)[0], model.base_model(ids)[0])


def test_a_stock_checkpoint_loads_with_dwa_at_the_identity(family, ids, tmp_path):
    stock = tiny.stock_model(family)
    stock.save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, config=tapered.taper(stock.config, "uniform", dwa="1x1"))
    assert_close(model(ids).logits, stock(ids).logits)


def test_bfloat16(family, ids, tmp_path):
    model = tiny.tapered_model(family)
    model.save_pretrained(tmp_path)
    half = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    logits = half(ids, exit_depth=4).logits
    assert logits.dtype == torch.bfloat16
    expected = model(ids, exit_depth=4).logits
    assert (logits - expected).norm() < 0.1 * expected.norm()


def test_device_map_with_offloaded_layers(ids, tmp_path):
    model = tiny.tapered_model(exit_lens=True)
    model.save_pretrained(tmp_path / "model")
    device_map = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"], "cpu")
    device_map |= {f"model.layers.{i}": "disk" if i % 2 else "cpu" for i in range(tiny.LAYERS)}
    device_map |= {"model.dwa": "disk", "model.lens": "disk"}
    for placement in (device_map, "auto"):
        loaded = AutoModelForCausalLM.from_pretrained(
            tmp_path / "model", device_map=placement, offload_folder=tmp_path / "offload"
        )
        assert_close(loaded(ids.to(loaded.device), exit_depth=5).logits.cpu(), model(ids, exit_depth=5).logits)


def test_sequence_classification_reads_the_exit(family, ids, tmp_path):
    model = tiny.tapered_model(family)
    model.save_pretrained(tmp_path)
    classifier = AutoModelForSequenceClassification.from_pretrained(tmp_path, num_labels=3, exit_depth=4)
    for depth, logits in ((4, classifier(ids).logits), (2, classifier(ids, exit_depth=2).logits)):
        assert_close(logits, classifier.score(model.base_model(ids, exit_depth=depth).last_hidden_state[:, -1]))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "depth_sampler")
        classifier.train()(ids, labels=torch.tensor([0, 2])).loss.backward()
    reached = [all(p.grad is not None for p in layer.parameters()) for layer in classifier.base_model.decoder_layers]
    assert reached == [True] * 4 + [False] * 2
