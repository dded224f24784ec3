#!/usr/bin/env python3
"""Converts a file of torch.save: weights to safetensors, or one tensor, such as a mel, to .npy.

It takes a state dict, a training checkpoint that has one, or a whole pickled model, whose source
code it does not need. It runs none of the code that the file names.

It needs `pip install torch safetensors numpy packaging`.
"""

import argparse
import importlib
import io
import pickle
import sys
import types
import warnings
import zipfile
from pathlib import Path
from typing import IO, Any

try:
    import numpy
    import safetensors.torch
    import torch
except ImportError as error:
    sys.exit(f"lockstep-convert: {error}; run `pip install torch safetensors numpy packaging`")

# All that a file may call. Each only puts a tensor or a dictionary together.
ALLOWED = {
    "collections.OrderedDict",
    "torch.Size",
    "torch._utils._rebuild_parameter",
    "torch._utils._rebuild_tensor",
    "torch._utils._rebuild_tensor_v2",
    "torch.nn.parameter.Parameter",
}
# Where training scripts put the model in a checkpoint.
MODEL_KEYS = ("state_dict", "model", "model_state_dict")


class Inert:
    """Stands for any other class or function that a file names, and only keeps its attributes."""

    def __new__(cls, *arguments: Any, **keywords: Any) -> "Inert":
        return super().__new__(cls)

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        self.attributes: Any = None

    def __setstate__(self, state: Any) -> None:
        self.attributes = state

    def ignore(self, *arguments: Any) -> None:
        """Pickle fills containers through these."""

    __setitem__ = append = extend = add = ignore


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" in ALLOWED:
            return getattr(importlib.import_module(module), name)
        # torch.load looks for a class's source by its module, so this one has none.
        return type("Inert", (Inert,), {"__module__": None, "origin": f"{module}.{name}"})


def load(path: Path) -> Any:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if any(name.endswith("/constants.pkl") for name in archive.namelist()):
                raise ValueError("it is TorchScript; in Python, save its state_dict() instead")

    def load_one(file: IO[bytes], **options: Any) -> Any:
        return Unpickler(file, **options).load()

    unpickling = types.SimpleNamespace(__name__="inert", Unpickler=Unpickler, load=load_one)
    with warnings.catch_warnings(), path.open("rb") as file:
        warnings.simplefilter("ignore")
        return torch.load(file, "cpu", pickle_module=unpickling, weights_only=False)


def is_module(value: Any) -> bool:
    attributes = getattr(value, "attributes", None)
    return isinstance(attributes, dict) and "_parameters" in attributes


def tensors_of(module: Any, prefix: str = "") -> dict[str, Any]:
    """What state_dict() would give, and the buffers that it leaves out."""
    parts = module.attributes
    own = {**parts["_parameters"], **parts["_buffers"]}
    found = {prefix + name: value for name, value in own.items() if value is not None}
    for name, child in parts["_modules"].items():
        if child is not None:
            found |= tensors_of(child, f"{prefix}{name}.")
    return found


def model_in(saved: Any, key: str | None) -> Any:
    if not isinstance(saved, dict):
        return saved
    if key is not None and key not in saved:
        raise ValueError(f"it has no {key!r}; give --key as one of {list(saved)[:20]}")
    for name in [key] if key is not None else MODEL_KEYS:
        if isinstance(saved.get(name), dict) or is_module(saved.get(name)):
            return saved[name]
    return saved


def as_safetensors(model: Any, metadata: dict[str, str]) -> bytes:
    if is_module(model):
        inner = model
        while inner.origin.endswith("DataParallel"):
            inner = inner.attributes["_modules"]["module"]
        # WaveGlow's two classes have the same weights, and use them differently.
        metadata = {"class": inner.origin} | metadata
        model = tensors_of(model)
    if not isinstance(model, dict) or not model:
        raise ValueError("it holds no model and no state dict; for one tensor, give OUT.npy")
    if others := [name for name, value in model.items() if not isinstance(value, torch.Tensor)]:
        raise ValueError(f"it has other things than tensors; give --key as one of {others[:20]}")
    # Tied weights share their memory, which safetensors refuses.
    weights = {name: value.detach().contiguous().clone() for name, value in model.items()}
    return bytes(safetensors.torch.save(weights, {"format": "pt"} | metadata))


def as_npy(tensor: Any) -> bytes:
    if not isinstance(tensor, torch.Tensor):
        raise ValueError("it is not one tensor; for weights, give OUT.safetensors")
    buffer = io.BytesIO()
    numpy.save(buffer, tensor.detach().float().contiguous().numpy())
    return buffer.getvalue()


def write(path: Path, content: bytes, overwrite: bool) -> None:
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} exists; give another name, or --overwrite to replace it")
    draft = path.with_name(f".{path.name}.partial")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="lockstep-convert", description=__doc__)
    parser.add_argument("input", type=Path, help="a .pt, .pth or .bin file")
    parser.add_argument("out", type=Path, help="the .safetensors or .npy file to write")
    parser.add_argument("--key", help="the entry of a checkpoint that holds the model")
    parser.add_argument(
        "--set", action="append", default=[], metavar="NAME=VALUE", help="metadata to store"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace OUT if it exists")
    options = parser.parse_args()
    if not all("=" in pair for pair in options.set):
        parser.error("--set takes NAME=VALUE, such as sample-rate=24000")
    if options.out.suffix not in (".safetensors", ".npy"):
        parser.error("OUT must end in .safetensors or .npy")
    try:
        saved = load(options.input)
        metadata = dict(pair.split("=", 1) for pair in options.set)
        if options.out.suffix == ".npy":
            content = as_npy(saved)
        else:
            content = as_safetensors(model_in(saved, options.key), metadata)
        write(options.out, content, options.overwrite)
    except Exception as error:  # A damaged pickle can raise anything.
        parser.exit(2, f"lockstep-convert: cannot convert {str(options.input)!r}: {error}\n")


if __name__ == "__main__":
    main()
