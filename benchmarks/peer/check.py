"""Checks the PyTorch FloWaveNet against the authors' values in $LOCKSTEP_TEST_DATA/reference."""

import json
import os
import sys
from pathlib import Path

import torch
from flowavenet import Config, FloWaveNet

SKIPPED = 77


def differences(file: Path) -> dict[str, tuple[float, float]]:
    """Each difference, with its tolerance."""
    from safetensors import safe_open

    with safe_open(file, "pt") as reference:
        settings = json.loads(reference.metadata()["config"])
        values = {name: reference.get_tensor(name) for name in reference.keys()}
    keys = ("n_block", "n_flow", "n_layer", "block_per_split", "width", "n_mels")
    model = FloWaveNet(Config(*(settings[key] for key in keys)))
    model.load_state_dict(
        {name[len("weight/") :]: v for name, v in values.items() if name.startswith("weight/")}
    )
    loss = model(values["input/audio"], values["input/mel"])
    loss.backward()

    grads = {f"grad/{name}": p.grad for name, p in model.named_parameters() if p.grad is not None}
    expected = {name for name in values if name.startswith("grad/")}
    both = sorted(expected & grads.keys())
    ours = torch.cat([grads[name].flatten() for name in both])
    theirs = torch.cat([values[name].flatten() for name in both])
    return {
        "loss": (abs((loss + values["expect/log_p"] + values["expect/logdet"]).item()), 1e-5),
        "whole gradient": (((ours - theirs).norm() / theirs.norm()).item(), 1e-5),
        "tensors with a gradient on one side only": (len(expected ^ grads.keys()), 0),
    }


def main() -> int:
    data = os.environ.get("LOCKSTEP_TEST_DATA")
    if not data:
        print("LOCKSTEP_TEST_DATA is not set, so the PyTorch model is not checked")
        return SKIPPED
    results = differences(Path(data) / "reference" / "flowavenet_tiny.safetensors")
    for name, (difference, tolerance) in results.items():
        print(f"PyTorch model, {name}: {difference:.2g} (at most {tolerance:g})")
    return 0 if all(difference <= tolerance for difference, tolerance in results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
