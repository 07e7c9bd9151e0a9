import copy
import importlib
import itertools
import json
import shutil
import sys
from pathlib import Path

import commands
import pytest
import tiny
import torch
from torch.testing import assert_close
from transformers import CONFIG_MAPPING, AutoModel, AutoModelForCausalLM, Trainer, TrainingArguments
from zoo import gated, plain

import tapered
from tapered.families.registered import registering
from tapered.families.registration import DETECTED
from tapered.inference.streaming import streamed

pytestmark = pytest.mark.filterwarnings("ignore:The exit at depth", "ignore:.*calibration tokens are few")
ZOO, TRUST, FEW = Path(plain.__file__).parent, "--trust-remote-code", ["--samples", 8, "--seq-len", 16]
SIZES = {"vocab_size": tiny.VOCAB, "hidden_size": 32, "num_hidden_layers": 4, "intermediate_size": 64}
CHECKPOINT = "parts.torch.utils.checkpoint.checkpoint"
_numbers = itertools.count()


def forget():
    """As in a process that has not met any of them."""
    for family in registering.KNOWN:
        DETECTED.pop(family.model_type, None)
        CONFIG_MAPPING._extra_content.pop(f"tapered_{family.model_type}", None)
    registering.KNOWN.clear()


@pytest.fixture(autouse=True)
def unregistered():
    yield
    forget()


@pytest.fixture(params=["plain", "gated"])
def stock(request):
    config, _, head = classes = {"plain": plain, "gated": gated}[request.param].CLASSES
    tapered.register_family(*classes)
    if request.param == "plain":
        return head(config(vocab_size=tiny.VOCAB)).eval()
    return head(config(**SIZES, num_attention_heads=4, tie_word_embeddings=True, initializer_range=0.1)).eval()


@pytest.fixture
def edited(tmp_path, monkeypatch):
    """Imports a copy of the plain decoder, with some of its text replaced."""

    def load(*changes):
        folder = Path(shutil.copytree(ZOO, tmp_path / f"lab{next(_numbers)}"))
        for old, new in changes:
            (file,) = [file for file in folder.glob("*.py") if old in file.read_text() and file.stem != "gated"]
            file.write_text(file.read_text().replace(old, new))
        monkeypatch.syspath_prepend(tmp_path)
        return importlib.import_module(f"{folder.name}.plain")

    return load


def test_widths_dwa_and_exits_agree_with_the_users_model(stock, ids):
    model = tapered.convert(stock, widths=[96, 80, 64, 72], dwa="1x1")
    assert isinstance(model, type(stock)) and model.num_parameters() > stock.num_parameters()
    assert_close(model(ids).logits, stock(ids).logits, atol=1e-4, rtol=1e-4)
    cut = copy.deepcopy(stock)
    del getattr(cut.base_model, model.config.family.layers)[2:]
    written = ids
    for _ in range(3):
        written = torch.cat([written, cut(written, use_cache=False).logits[:, -1:].argmax(-1)], dim=1)
    assert torch.equal(model.generate(ids, exit_depth=2, max_new_tokens=3, eos_token_id=None), written)
    states = model(ids, exit_depth=2, output_hidden_states=True).hidden_states
    assert len(states) == 3
    assert_close(states[-1], cut.base_model(ids).last_hidden_state, atol=1e-4, rtol=1e-4)


def test_accumulation_gives_the_gradient_of_both_terms_over_all_tokens(stock, ids, tmp_path):
    model = AutoModelForCausalLM.from_config(tapered.taper(stock.config, dwa="2x1", depth_sampler=[2]))
    labels, start = ids.clone(), copy.deepcopy(model).eval()
    labels[0, 4:] = -100
    for depth in (2, 4):
        torch.nn.functional.cross_entropy(start(ids, exit_depth=depth).logits[:, :-1].mT, labels[:, 1:]).backward()
    options = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "max_steps": 1, "save_strategy": "no"}
    options |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "use_cpu": True}
    rows = [{"input_ids": row, "labels": wanted} for row, wanted in zip(ids, labels, strict=True)]
    Trainer(model, TrainingArguments(tmp_path, **options), train_dataset=rows).train()
    for after, before in zip(model.parameters(), start.parameters(), strict=True):
        assert_close(after, before - 0.1 * before.grad, atol=1e-5, rtol=1e-4)


@pytest.mark.slow
def test_a_checkpoint_loads_with_neither_package_and_saves_again(stock, ids, tmp_path):
    model = AutoModelForCausalLM.from_config(tapered.taper(stock.config, dwa="1x1")).eval()
    model.base_model.dwa.offsets.data.normal_(std=0.1)
    model.save_pretrained(tmp_path / "first")
    assert_close(AutoModel.from_pretrained(tmp_path / "first").state_dict(), model.base_model.state_dict())
    script = f"""
sys.modules["zoo"] = None
import torch
from transformers import AutoModelForCausalLM as Auto
Auto.from_pretrained("{tmp_path}/first", trust_remote_code=True).save_pretrained("{tmp_path}/second")
model = Auto.from_pretrained("{tmp_path}/second", trust_remote_code=True)
print(model(torch.tensor({ids.tolist()}), exit_depth=3).logits[:, -1].tolist())"""
    printed = commands.process([sys.executable, "-c", commands.WITHOUT_PACKAGE + script])
    assert_close(torch.tensor(json.loads(printed)), model(ids, exit_depth=3).logits[:, -1])


@pytest.mark.slow
def test_every_command_needs_the_flag_and_works_with_it(stock, ids, text_file, rows_file, tmp_path, hub):
    stock.save_pretrained(tmp_path / "stock")
    tiny.tokenizer().save_pretrained(tmp_path / "stock")
    tapered.convert_checkpoint(tmp_path / "stock", source := tmp_path / "source", schedule="keep")
    text, task = ["--data", text_file], ["--data", rows_file, "--answers-only", "--samples", 16]
    for command, *options in (
        ["plan"],
        ["eval", *text, *FEW, "--depth", "all"],
        ["generate", "The", "--depth", 2, "--max-new-tokens", 3],
        ["analyze", tmp_path / "report", *text, "--samples", 8],
        ["convert", tmp_path / "cut", *FEW, "--budget", 0.75, "--exit-lens", "--heal-tokens", 256],
        ["convert", tmp_path / "task", *task, "--budget", 0.75, "--heal-tokens", 2000],
        ["train", tmp_path / "tuned", *text, "--seq-len", 16, "--max_steps", 2, "--lora", "--depth-sampler", "uniform"],
        ["push", "user/own"],
    ):
        forget()
        assert TRUST in commands.refuse(tmp_path, command, source, *options)
        commands.succeed(command, source, *options, TRUST)
    assert "No other runtime" in commands.refuse(tmp_path, "export", source, tmp_path / "gguf", TRUST)
    advice = json.loads((tmp_path / "report/results.json").read_text())["advice"]
    assert all(TRUST in each["command"] for each in advice if each["command"])
    forget()
    assert_close(tapered.convert("user/own", "keep", trust_remote_code=True)(ids).logits, stock(ids).logits)
    for name in ("cut", "task", "tuned"):
        forget()
        assert commands.scores(tmp_path / name, text_file, TRUST)["loss"] > 0


def test_a_checkpoints_code_neither_runs_unasked_nor_is_swapped_for_the_registered(ids, tmp_path):
    tapered.register_family(*plain.CLASSES)
    model = tapered.convert(plain.PlainForCausalLM(plain.PlainConfig()).eval(), "keep")
    model.save_pretrained(tmp_path / "model")
    code, mark = tmp_path / "model/own_parts_tapered.py", tmp_path / "ran"
    code.write_text(code.read_text().replace("tanh", "sin") + f"\nopen({str(mark)!r}, 'w').close()\n")
    assert "not that of the registered" in commands.refuse(tmp_path, "plan", tmp_path / "model")
    theirs = tapered.convert(tmp_path / "model", "keep", trust_remote_code=True)
    assert mark.exists() and not torch.allclose(theirs(ids).logits, model(ids).logits, atol=1e-3)
    assert tapered.taper(plain.PlainConfig()).family is model.config.family


def test_the_auto_classes_do_not_run_an_old_checkpoint_with_edited_code(edited, ids, tmp_path):
    tapered.register_family(*plain.CLASSES)
    (old := tapered.convert(plain.PlainForCausalLM(plain.PlainConfig()).eval(), "keep")).save_pretrained(tmp_path / "o")
    tapered.register_family(*edited(("tanh", "sin")).CLASSES)
    with pytest.raises(tapered.TaperedError, match="other code than the registered plain"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "o", trust_remote_code=True)
    assert_close(tapered.convert(tmp_path / "o", "keep")(ids).logits, old(ids).logits)
    asked = AutoModelForCausalLM.from_pretrained(tmp_path / "o", own_code_hash=None)
    assert not torch.allclose(asked(ids).logits, old(ids).logits, atol=1e-3)


def test_first_weights_that_a_taper_would_not_get_are_warned_of(edited):
    scaled = "        self.ff[2].weight.data /= 3\n\n    def forward(self, x):\n        x = x + self.scale"
    with pytest.warns(UserWarning, match=r"ff\.2 .* _init_weights"):
        tapered.register_family(*edited(("\n    def forward(self, x):\n        x = x + self.scale", scaled)).CLASSES)


def test_layerdrop_is_refused_only_where_a_skipped_layer_would_be_missed(ids):
    tapered.register_family(*plain.CLASSES)
    for shape in ({"dwa": "1x1"}, {"depth_sampler": "uniform"}):
        model = AutoModelForCausalLM.from_config(tapered.taper(plain.PlainConfig(layerdrop=0.1), **shape))
        assert model.eval()(ids, labels=ids).loss > 0
        with pytest.raises(tapered.TaperedError, match="layerdrop to 0"):
            model.train()(ids, labels=ids)


@pytest.mark.parametrize(("path", "fix"), [("plain.PlainConfig", "from .name"), ("a.b.C", "module.Class")])
def test_a_recipe_that_cannot_be_imported_says_how_to_write_it(path, fix, tmp_path):
    (tmp_path / "plain.py").write_text("import neighbour\n")
    (tmp_path / "neighbour.py").touch()
    (tmp_path / "recipe.json").write_text(json.dumps({"model_type": "plain", "auto_map": {"AutoConfig": path}}))
    assert fix in commands.refuse(tmp_path, "plan", tmp_path / "recipe.json", TRUST)


def test_two_families_in_one_module_keep_their_own_checkpoints(edited, tmp_path):
    twins = """
class TwinConfig(PlainConfig):
    model_type = "twin"
    __init__ = PlainConfig.__init__
class TwinModel(PlainModel):
    config_class = TwinConfig
class TwinForCausalLM(PlainForCausalLM):
    config_class = TwinConfig
    def __init__(self, config):
        super().__init__(config)
        self.trunk = TwinModel(config)
"""
    module = edited(("CLASSES =", f"{twins}CLASSES ="))
    tapered.register_family(*module.CLASSES)
    tapered.register_family(module.TwinConfig, module.TwinModel, module.TwinForCausalLM)
    (model := tapered.convert(module.PlainForCausalLM(module.PlainConfig()), "keep")).save_pretrained(tmp_path / "out")
    assert type(tapered.convert(tmp_path / "out", "keep")) is type(model)


def test_tensors_outside_any_called_module_go_to_the_device_too(edited):
    loose = """
        self.shift, self.table = nn.Parameter(self.ln_f.weight.detach() / 9), nn.Embedding(8, config.dim)
        self.register_buffer("is_kept", self.shift > 0)
        self.post_init()

    def get_input_embeddings(self):
        return self.wte"""
    module = edited(
        ("\n        self.post_init()\n\n    def get_input_embeddings(self):\n        return self.wte", loose),
        ("x = self.wte(input_ids)", "x = self.wte(input_ids) + self.shift * self.is_kept + self.table.weight[0]"),
    )
    tapered.register_family(*module.CLASSES)
    model = tapered.convert(module.PlainForCausalLM(module.PlainConfig()), "keep").bfloat16()
    body = model.base_model
    with streamed(model, torch.device("cpu")):
        found = [tensor.dtype for tensor in (body.shift, body.table.weight, body.is_kept, body.blocks[0].ln1.weight)]
    assert found == [torch.float32, torch.float32, torch.bool, torch.bfloat16] and model.dtype == torch.bfloat16


def test_a_model_that_is_remote_code_already_is_tapered_from_its_folder(ids, tmp_path):
    stock = plain.PlainForCausalLM(plain.PlainConfig()).eval()
    stock.config.auto_map = {"AutoConfig": "plain.PlainConfig", "AutoModelForCausalLM": "plain.PlainForCausalLM"}
    stock.save_pretrained(tmp_path / "in")
    (tmp_path / "in/plain.py").write_text(
        (ZOO / "plain.py")
        .read_text()
        .replace("from . import parts", "from .parts import RunningMean")
        .replace("parts.Run", "Run")
    )
    shutil.copy(ZOO / "parts.py", tmp_path / "in")
    tapered.register_family(*plain.CLASSES)  # whose code is not the folder's
    assert TRUST in commands.refuse(tmp_path, "plan", tmp_path / "in")
    commands.succeed("convert", tmp_path / "in", tmp_path / "out", "--widths", "96,64,64,80", TRUST)
    forget()
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "out", trust_remote_code=True)
    assert_close(tapered.convert(loaded, "keep", dwa="1x1")(ids).logits, stock(ids).logits, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("old", "new", "advice"),
    [
        (".cumsum(1) / counts", ".sum(1, keepdim=True) / counts", "Mask the token mixer"),
        ("nn.GELU()", "nn.Softmax(-1)", "treat each neuron alone"),
        ("x = block(x)", "x = x + block(x)", "add the residual inside the layer"),
        ("x = block(x)", "x = block.forward(x)", "Call each as a module"),
        ("self.ln_f(x)", "self.ln_f(x) * 2", "hint final_norm"),
        (".last_hidden_state)", ".last_hidden_state) / 3", "scale_logits"),
        ("logits[:, :-1].mT, labels[:, 1:]", "logits.mT, labels", "which shifts them"),
        ("input_ids, **kwargs", "input_ids", r"takes no \*\*kwargs"),
        ("BaseModelOutput(last_hidden_state=self.ln_f(x))", "self.ln_f(x)", "tiny copy of it runs"),
        ("input_ids, labels=None, **kwargs):", "idx, labels=None, **kwargs):", "takes no input_ids"),
        ("bias=False)\n        self.post_init()", "bias=False)", r"Call self.post_init\(\) last in its"),
        (".last_hidden_state)", ".last_hidden_state) * 32 / self.config.dim", "scale_logits"),
        ("x = self.wte(input_ids)", "x = self.wte(input_ids); x = x + x[:, 127:128].sum(1, True)", "Mask the token"),
        ("x = block(x)", f"x = {CHECKPOINT}(block, x, use_reentrant=True) if self.training else block(x)", "Gradient"),
        ("x = block(x)", f"x = {CHECKPOINT}(block, x, use_reentrant=False) if self.training else block(x)", "Gradient"),
        ("x = block(x)", "x = x if self.training and x.new_empty(()).uniform_() < 0.2 else block(x)", "Skip none"),
        ('base_model_prefix = "trunk"', "", "set base_model_prefix"),
        ("(Base, GenerationMixin)", "(Base)", "Add transformers.GenerationMixin"),
        ("nn.ModuleList(Block(config) for _ in range(config.depth))", "nn.Sequential(Block(config))", "nn.ModuleList"),
        ('"hidden_size": "dim", ', "", "attribute_map"),
        ('model_type = "plain"', 'model_type = "llama"', "that transformers lacks"),
        (
            "import torch\n",
            "import torch, pathlib\nopen(pathlib.Path(__file__).with_name('gated.py')).close()\n",
            "read no other file",
        ),
    ],
)
def test_a_failed_check_says_what_to_do_differently(edited, old, new, advice):
    with pytest.raises(tapered.TaperedError, match=advice):
        tapered.register_family(*edited((old, new)).CLASSES)
    assert not registering.KNOWN


def test_hints_name_what_cannot_be_found_and_travel_with_the_checkpoint(edited, ids, tmp_path):
    module = edited(
        ("inner=64", "inner=32"),
        ("nn.LayerNorm(config.dim)\n        self.blocks", "nn.Tanh()\n        self.blocks"),
        (".last_hidden_state)", ".last_hidden_state) / 3"),
        ("CLASSES =", "def third(logits, config):\n    return logits / 3\n\n\nCLASSES ="),
    )
    hints = {"mlp": "ff", "mlp_inputs": ("0",), "mlp_output": "2", "final_norm": "ln_f", "scale_logits": module.third}
    for missing in hints:
        with pytest.raises(tapered.TaperedError, match=missing):
            tapered.register_family(*module.CLASSES, **{name: hints[name] for name in hints.keys() - {missing}})
    tapered.register_family(*module.CLASSES, **hints)
    stock = module.PlainForCausalLM(module.PlainConfig()).eval()
    tapered.convert(stock, widths=[48, 32, 40, 32]).save_pretrained(tmp_path / "out")
    forget()
    assert_close(tapered.convert(tmp_path / "out", "keep", trust_remote_code=True)(ids).logits, stock(ids).logits)


def test_bad_arguments_are_named():
    local = type("Local", (plain.PlainForCausalLM,), {"__module__": "__main__"})
    for classes, hints, cause in (
        ((plain.PlainConfig(), *plain.CLASSES[1:]), {}, "config_class is"),
        ((*plain.CLASSES[:2], local), {}, "a module of its own"),
        (plain.CLASSES, {"norm": "ln_f"}, "no hint norm"),
        (plain.CLASSES, {"mlp": "fff"}, "one of: ln1, ln2, mix, ff"),
        (plain.CLASSES, {"mlp_inputs": "0"}, "The hint mlp_inputs"),
        (plain.CLASSES, {"scale_logits": lambda logits, _: logits}, "top level"),
    ):
        with pytest.raises(tapered.TaperedError, match=cause):
            tapered.register_family(*classes, **hints)


def test_shipped_code_keeps_the_model_and_drops_the_script(edited, tmp_path):
    (tmp_path / "beside.py").write_bytes("\ufeff# café\r\nSCALE = 0.5\r\n".encode())
    script = "\nimport tapered\ntapered.register_family(*CLASSES)\nif __name__ == '__main__':\n    import unittest\n"
    module = edited(
        ("from . import parts", "import yaml, beside\nfrom . import parts"),
        ("depth**-0.5", "beside.SCALE"),
        ("PlainModel, PlainForCausalLM\n", f"PlainModel, PlainForCausalLM\n{script}"),
    )
    module.PlainForCausalLM(module.PlainConfig()).save_pretrained(tmp_path / "in")
    tapered.convert_checkpoint(tmp_path / "in", out := tmp_path / "out", schedule="keep")
    assert {file.stem for file in out.glob("own_*")} == {
        f"own_{n}_tapered" for n in ("family", "plain", "parts", "beside")
    }
    shipped = (out / "own_plain_tapered.py").read_text()
    assert "register_family" not in shipped and "unittest" not in shipped and "# in place" in shipped
    assert "needs only PyYAML, torch and transformers" in (out / "README.md").read_text()
