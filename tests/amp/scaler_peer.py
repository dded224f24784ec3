"""Prints torch.amp.GradScaler's scale and whether it skipped, for each step of a script.

The script has one character a step: "x" for an overflow and "." for a clean step.
"""

import sys

import torch

weight = torch.nn.Parameter(torch.zeros(1))
optimizer = torch.optim.SGD([weight], lr=1.0)
scaler = torch.amp.GradScaler("cpu", growth_interval=3)
for mark in sys.argv[1]:
    scale, before = scaler.get_scale(), weight.item()
    optimizer.zero_grad()
    scaler.scale(weight.sum() * (float("inf") if mark == "x" else 1.0)).backward()
    scaler.step(optimizer)
    scaler.update()
    print(int(scale), int(weight.item() == before))
