"""Fine-tunes distilgpt2 on a text file with Hugging Face's Trainer."""

import argparse
import contextlib
import pydoc_data.topics
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import bide

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--text", type=Path, help="default: Python's own language reference")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--length", type=int, default=128)
parser.add_argument("--eager", action="store_true", help="leave the scope out")
args = parser.parse_args()

text = args.text.read_text() if args.text else "\n".join(pydoc_data.topics.topics.values())
tokens = AutoTokenizer.from_pretrained("distilbert/distilgpt2")(text, verbose=False)["input_ids"]
rows = [{"input_ids": row, "labels": row} for row in torch.tensor(tokens).unfold(0, args.length, args.length)]
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")

with tempfile.TemporaryDirectory() as folder, contextlib.nullcontext() if args.eager else bide.scope():
    settings = TrainingArguments(folder, max_steps=args.steps, per_device_train_batch_size=4, save_strategy="no")
    result = Trainer(model, settings, train_dataset=rows).train()
print(f"loss {result.training_loss:.4f}")
