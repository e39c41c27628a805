"""Continues a prompt with distilgpt2. The key-value cache grows at each token, and one program serves every length."""

import argparse
import contextlib

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import bide

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompt", nargs="?", default="A compiler is a program that")
parser.add_argument("--tokens", type=int, default=100)
parser.add_argument("--eager", action="store_true", help="leave the scope out")
args = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").to(device)
prompt = tokenizer(args.prompt, return_tensors="pt").to(device)

with contextlib.nullcontext() if args.eager else bide.scope():
    tokens = model.generate(**prompt, max_new_tokens=args.tokens, repetition_penalty=1.3)
print(tokenizer.decode(tokens[0]))
