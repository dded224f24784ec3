"""Writes a model in Python, has fine_tune.cpp train it on two ranks, and loads the result back.

python examples/fine_tune.py build/bin
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn


def main(programs: Path, folder: Path) -> int:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 2))
    # Far from the origin, so that the norm's statistics matter.
    inputs = torch.randn(1024, 2) + 5
    labels = ((inputs - 5).prod(1) > 0).long()

    script, data, tuned = folder / "model.pt", folder / "data.safetensors", folder / "tuned"
    torch.jit.script(model).save(str(script))
    save_file({"inputs": inputs, "labels": labels}, data)
    launcher, trainer = programs / "lockstep-run", programs / "example_fine_tune"
    subprocess.run([launcher, "-n", "2", "--", trainer, script, data, tuned], check=True)

    model.load_state_dict(load_file(tuned))
    accuracy = (model.eval()(inputs).argmax(1) == labels).float().mean().item()
    print(f"accuracy {accuracy:.2f}")
    return 0 if accuracy > 0.9 else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(sys.argv[1]).resolve(), Path(scratch)))
