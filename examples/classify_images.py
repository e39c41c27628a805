"""Names what is in some images, with ResNet-50."""

import argparse
import contextlib

import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModelForImageClassification

import bide

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("images", nargs="*", help="default: views of the Mandelbrot set")
parser.add_argument("--eager", action="store_true", help="leave the scope out")
args = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
processor = AutoImageProcessor.from_pretrained("microsoft/resnet-50")
model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").to(device)
fractals = (Image.effect_mandelbrot((256, 256), (-0.75 - r, -r, -0.75 + r, r), 100) for r in (1.5, 1, 0.6, 0.3, 0.1))

with torch.inference_mode(), contextlib.nullcontext() if args.eager else bide.scope():
    for image in map(Image.open, args.images) if args.images else fractals:
        inputs = processor(image.convert("RGB"), return_tensors="pt").to(device)
        chance, label = model(**inputs).logits[0].softmax(0).max(0)
        print(f"{model.config.id2label[label.item()]}: {chance.item():.2f}")
