"""What people do to a stock model works here too, or fails loudly."""

import copy
import pickle
import sys

import commands
import peft
import pytest
import tiny
import torch
import transformers
from torch.testing import assert_close
from transformers import Trainer, TrainingArguments

import tapered

pytestmark = pytest.mark.filterwarnings("ignore:The exit at depth", "ignore:fan_in_fan_out")

EDITS = {
    "delete": lambda layers: layers.__delitem__(2),
    "swap": lambda layers: layers.insert(1, layers.pop(4)),
    "copy": lambda layers: layers.insert(3, copy.deepcopy(layers[2])),
    "repeat": lambda layers: layers.__setitem__(3, layers[2]),
}


def twins(family="llama", **options):
    stock = tiny.stock_model(family)
    return tapered.convert(stock, "keep", **options), stock


@pytest.mark.slow
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "gpt_neox"])
def test_edited_layers_run_as_in_the_stock_model(family, edit, ids):
    model, stock = twins(family)
    stock_layers = getattr(stock.base_model, model.config.family.layers)
    EDITS[edit](model.base_model.decoder_layers), EDITS[edit](stock_layers)
    assert torch.equal(model(ids, use_cache=False).logits, stock(ids, use_cache=False).logits)
    if edit == "repeat":
        with pytest.raises(ValueError, match="listed once"):
            model(ids, exit_depth=4)
    else:
        del stock_layers[4:]
        assert torch.equal(model(ids, exit_depth=4, use_cache=False).logits, stock(ids, use_cache=False).logits)


@pytest.mark.parametrize("edit", [*EDITS.values(), lambda layers: layers.pop(-1)])
@pytest.mark.parametrize("features", [{"dwa": "2x1"}, {"dwa": "none", "exit_lens": True}])
def test_dwa_and_the_lens_refuse_edited_layers(features, edit, ids):
    model = tiny.tapered_model(**features)
    edit(model.model.layers)
    with pytest.raises(ValueError, match="as they were built"):
        model(ids)


def test_a_stock_layer_runs_but_cannot_be_skipped(ids):
    model, stock = twins()
    model.model.layers[4] = stock.model.layers[4]
    assert torch.equal(model(ids).logits, stock(ids).logits)
    with pytest.raises(ValueError, match="this model's kind"):
        model(ids, exit_depth=2)


@pytest.mark.parametrize("dwa", ["1x1", "2x3"])
def test_second_derivatives_and_torch_func_match_finite_differences(dwa, ids):
    model = tiny.tapered_model(dwa=dwa, attn_implementation="eager").double()
    weights = dict(model.named_parameters())
    direction = {name: 0.1 * torch.randn_like(weight) for name, weight in weights.items()}

    def loss(values, rows=ids):
        return torch.func.functional_call(model, values, (rows,), {"use_cache": False}).logits.square().mean()

    def gradient(step):
        moved = {name: weight + step * direction[name] for name, weight in weights.items()}
        return torch.autograd.grad(loss(moved), list(moved.values()), create_graph=True)

    def flat(tensors):
        return torch.cat([tensor.flatten() for tensor in tensors])

    product = flat(torch.autograd.grad(gradient(0), list(weights.values()), list(direction.values())))
    expected = (flat(gradient(1e-3)) - flat(gradient(-1e-3))) / 2e-3
    assert (product - expected).norm() < 0.01 * expected.norm()
    assert_close(flat(torch.func.grad(loss)(weights).values()), flat(gradient(0)), atol=1e-5, rtol=1e-4)
    by_row = torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0))(weights, ids[:, None])
    assert_close(flat(g.mean(0) for g in by_row.values()), flat(gradient(0)), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("keep", [4, torch.arange(8, 12)])
def test_the_telescopic_loss_on_the_last_tokens(family, ids, keep):
    model = tiny.tapered_model(family, depth_sampler=[3]).train()
    labels = ids.masked_fill(torch.arange(12) < 9, -100)
    assert_close(model(ids, labels=ids[:, -4:], logits_to_keep=keep).loss, model(ids, labels=labels).loss)


@pytest.mark.parametrize("family", ["llama", "rwkv"])
def test_half_precision_weights_under_autocast_of_another_kind(family, ids):
    model = tiny.tapered_model(family, exit_lens=True)
    expected = model(ids, exit_depth=5).logits
    if family == "rwkv":  # on a GPU, autocast makes its first norm return float32 after embeddings that are not
        model.rwkv.embeddings.bfloat16()
        model.rwkv.blocks[0].pre_ln.register_forward_hook(lambda _, args, state: state.float())
    else:
        model.half()
    with torch.autocast("cpu", torch.bfloat16):
        logits = model(ids, exit_depth=5, use_cache=False).logits
    assert (logits - expected).norm() < 0.1 * expected.norm()
    logits.float().sum().backward()
    assert model.base_model.dwa.offsets.grad.isfinite().all()


@pytest.mark.parametrize("head", ["SequenceClassification", "TokenClassification", "QuestionAnswering"])
def test_every_stock_head_reads_any_exit(family, head, ids, tmp_path):
    auto = getattr(transformers, f"AutoModelFor{head}")
    if type(tiny.stock_config(family)) not in auto._model_mapping:
        pytest.skip("the stock family has no such head")
    model, stock = twins(family)
    model.save_pretrained(tmp_path)
    ours, report = auto.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(key.startswith(ours.base_model_prefix) for key in report["missing_keys"])
    short = auto.from_config(tiny.stock_config(family, layers=3)).eval()
    short.base_model.load_state_dict(stock.base_model.state_dict(), strict=False)
    new_weights = {key: ours.state_dict()[key] for key in report["missing_keys"]}
    assert not short.load_state_dict(new_weights, strict=False).unexpected_keys
    assert_close(ours(ids, exit_depth=3)[0], short(ids, use_cache=False)[0])


def test_gpt2s_double_head_reads_any_exit(ids):
    model = tapered.TaperedGPT2DoubleHeadsModel(tiny.tapered_model("gpt2").config).eval()
    state = model.transformer(ids, exit_depth=2).last_hidden_state
    assert_close(model(ids, exit_depth=2).mc_logits, model.multiple_choice_head(state).squeeze(-1))


def test_it_prints_its_own_name_and_label_smoothing_shifts_the_labels(ids, tmp_path):
    model, stock = twins()
    assert repr(model).startswith("TaperedLlamaForCausalLM(")
    settings = TrainingArguments(str(tmp_path), label_smoothing_factor=0.1, use_cpu=True, report_to="none")
    assert_close(*(Trainer(m, settings).compute_loss(m, {"input_ids": ids, "labels": ids}) for m in (model, stock)))


@pytest.mark.slow
def test_remote_code_pickles_into_a_fresh_process(ids, tmp_path):
    model = tiny.tapered_model(exit_lens=True)
    model.save_pretrained(tmp_path / "model")
    dump = """
import copy, pickle, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1] + "/model", trust_remote_code=True)
transformers.AutoModel.from_pretrained(sys.argv[1] + "/model", trust_remote_code=True)
open(sys.argv[1] + "/pickle", "wb").write(pickle.dumps(copy.copy(copy.deepcopy(model))))"""
    load = f"""
import pickle, torch
logits = pickle.load(open(sys.argv[1] + "/pickle", "rb"))(torch.tensor({ids.tolist()}), exit_depth=4).logits
open(sys.argv[1] + "/logits", "wb").write(pickle.dumps(logits.detach()))"""
    for script in (dump, load):
        commands.process([sys.executable, "-c", commands.WITHOUT_PACKAGE + script, tmp_path])
    assert_close(pickle.loads((tmp_path / "logits").read_bytes()), model(ids, exit_depth=4).logits)


@pytest.mark.slow
@pytest.mark.parametrize("method", sorted(peft.PEFT_TYPE_TO_CONFIG_MAPPING, key=str), ids=lambda kind: kind.value)
def test_each_peft_method_does_what_it_does_to_the_stock_model(method, ids):
    needs = {"num_virtual_tokens": 2, "total_step": 10, "adapter_len": 2, "adapter_layers": 2, "encoder_hidden_size": 8}
    needs |= {"vector_length": 8, "n_frequency": 16, "block_size": 8, "effective_rank": 4}
    kind = peft.PEFT_TYPE_TO_CONFIG_MAPPING[method]
    settings = {name: value for name, value in needs.items() if name in kind.__dataclass_fields__}

    def adapted(model):
        torch.manual_seed(0)
        model = peft.get_peft_model(model, kind(task_type="CAUSAL_LM", **settings)).eval()
        trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        for weight in trained.values():
            weight.data += 0.02 * torch.randn_like(weight)
        return list(trained), model(input_ids=ids, attention_mask=torch.ones_like(ids)).logits

    model, stock = twins(dwa="2x1")
    try:
        names, logits = adapted(stock)
    except Exception as error:
        pytest.skip(f"with these settings it fails on the stock model: {error!r}")
    if method == "SHADOW":  # it builds a model of one layer from the config, which has no one width to give it
        with pytest.raises(ValueError, match="6 widths for 1 layers"):
            adapted(model)
        return
    ours = adapted(model)
    assert ours[0] == names
    assert_close(ours[1], logits)


def test_several_adapters_at_once(ids):
    base = tiny.tapered_model()

    def with_two(**options):
        settings = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **options)
        model = peft.get_peft_model(copy.deepcopy(base), settings, "a")
        model.add_adapter("b", settings)
        return model.eval()

    model = with_two()
    mixed = model(ids, adapter_names=["a", "b"], exit_depth=4).logits
    for row, name in enumerate("ab"):
        model.set_adapter(name)
        assert_close(mixed[row], model(ids, exit_depth=4).logits[row])

    model = with_two(modules_to_save=["dwa"])
    before = model(ids).logits
    model.get_base_model().model.dwa.modules_to_save["b"].offsets.data += 0.1
    assert torch.equal(model(ids).logits, before)
    with model.disable_adapter():
        assert_close(model(ids).logits, base(ids).logits)
    with pytest.raises(TypeError, match="Mixed batching"):  # PEFT cannot give each row its own copy of a module
        model(ids, adapter_names=["a", "b"])


def test_peft_can_repeat_layers(ids):
    settings = peft.LoraConfig(task_type="CAUSAL_LM", layer_replication=[(0, 4), (2, 6)])
    assert_close(*(peft.get_peft_model(model, copy.deepcopy(settings))(ids).logits for model in twins()))
