"""What someone without this package does with a published model: `python downstream_user.py REPO TEXT_FILE FOLDER`."""

import json
import pickle
import sys
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

if __name__ == "__main__":
    sys.modules["tapered"] = None  # makes importing it fail
    repo, text, folder = sys.argv[1:]
    trust = {"trust_remote_code": True}
    config, tokenizer = AutoConfig.from_pretrained(repo, **trust), AutoTokenizer.from_pretrained(repo, **trust)
    body, model = AutoModel.from_pretrained(repo, **trust), AutoModelForCausalLM.from_pretrained(repo, **trust)
    ids = tokenizer(Path(text).read_text()[:4000], return_tensors="pt").input_ids[0, :256].view(4, 64)
    torch.testing.assert_close(model.get_output_embeddings()(body(ids).last_hidden_state), model(ids).logits)
    torch.testing.assert_close(pickle.loads(pickle.dumps(model))(ids).logits, model(ids).logits)
    written = tokenizer.decode(model.generate(ids[:1, :8], max_new_tokens=24, do_sample=False)[0])

    model = model.float()
    before = model(ids, labels=ids).loss.item()
    arguments = TrainingArguments(
        folder, max_steps=4, learning_rate=2e-4, use_cpu=True, report_to="none", save_strategy="no"
    )
    trainer = Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in ids])
    trainer.train()
    trainer.save_model(f"{folder}/trained")
    after = model.eval()(ids, labels=ids)
    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained(f"{folder}/trained", **trust)(ids).logits, after.logits
    )

    # A save by any class keeps the code for all of them.
    body.save_pretrained(f"{folder}/body")
    config.save_pretrained(f"{folder}/config")
    AutoModel.from_pretrained(f"{folder}/body", **trust)
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(f"{folder}/config", **trust), **trust)
    learned = bool(model.base_model.dwa.offsets.any())
    print(json.dumps({"text": written, "before": before, "after": after.loss.item(), "dwa_learned": learned}))
