"""Reads a file with the reference safetensors library, and writes it again with one more tensor."""

import sys

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

source, target = sys.argv[1:]
tensors = load_file(source)
with safe_open(source, "pt") as file:
    metadata = file.metadata()
tensors["sum"] = tensors["BFloat16"].to(torch.float64).sum()
save_file(tensors, target, metadata)
