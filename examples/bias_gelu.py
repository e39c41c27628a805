"""Two ops become one kernel. To see it: irdump --stage fused examples/bias_gelu.py"""

import torch
import torch.nn.functional as F

import bide

device = "cuda" if torch.cuda.is_available() else "cpu"
with bide.eager():  # Keeps the inputs out of the graph under irdump, which opens a scope of its own.
    x = torch.randn(1024, 4096, device=device)
    bias = torch.randn(4096, device=device)

with bide.scope(compile="always"):
    y = F.gelu(x + bias)

metrics = bide.metrics()
print(f"{metrics['recorded_ops']} ops ran as {metrics['kernel_launches']} kernel")
with bide.eager():
    print("matches eager:", torch.allclose(y, F.gelu(x + bias), atol=1e-5))
