"""Trains real torch tensors through the C interface, as host.c does.

lockstep-run -n 2 -- python host.py PREFIX/lib/liblockstep.so FOLDER STEPS
"""

import ctypes
import json
import os
import sys
import time
from ctypes import POINTER, byref, c_double, c_int, c_int64, c_void_p

import torch

library = ctypes.CDLL(sys.argv[1])
library.lockstep_error.restype = ctypes.c_char_p
folder, last_step = os.fsencode(sys.argv[2]), int(sys.argv[3])


class Result(ctypes.Structure):
    _fields_ = [("norm", c_double), ("scale", c_double), ("applied", c_int), ("skipped", c_int)]


def call(name: str, *arguments: object) -> None:
    if getattr(library, f"lockstep_{name}")(*arguments) != 0:
        raise RuntimeError(library.lockstep_error().decode(errors="replace"))


def held(tensor: torch.Tensor) -> object:
    """An at::Tensor is one pointer, which Python calls _cdata."""
    return byref(c_void_p(tensor._cdata))


def make_model(gpu: int) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
    torch.manual_seed(0)

    def draw(*shape: int) -> torch.Tensor:
        return (torch.randn(shape) / 16).to("cpu" if gpu < 0 else f"cuda:{gpu}")

    shapes = {"in.weight": (256, 1024), "out.weight": (1024, 256), "out.bias": (256,)}
    model = {name: draw(*shape).requires_grad_() for name, shape in shapes.items()}
    return model | {"in.mean": draw(256)}, draw(1000, 256) * 16


def loss_of(x: torch.Tensor) -> torch.Tensor:
    model["in.mean"].lerp_(x.mean(0), 0.1)
    hidden = torch.dropout(x.mm(model["in.weight"]).relu(), 0.1, True)
    return torch.nn.functional.mse_loss(hidden.mm(model["out.weight"]) + model["out.bias"], x)


# Attach.
world, plugin, rank, size, gpu = c_void_p(), c_void_p(), c_int(), c_int(), c_int()
call("world_open", torch.__version__.encode(), byref(world))
call("world_place", world, byref(rank), byref(size), byref(gpu))
model, inputs = make_model(gpu.value)
call("open", world, byref(plugin))
for (name, tensor), group in zip(model.items(), [0, 0, 1, -1], strict=True):
    call("add_tensor", plugin, name.encode(), held(tensor), group)
groups = [{"lr": 1e-3}, {"lr": 1e-2, "weight_decay": 0}]
options = {"opt_level": "O2", "max_grad_norm": 1, "optimizer": "AdamW", "groups": groups}
call("attach", plugin, json.dumps(options).encode())
call("add_sampler", plugin, b'{"dataset_size": 1000, "global_batch_size": 111}')
call("resume", plugin, folder)
call("rescue_to", plugin, folder)

# Train.
steps, epoch, count, stop = c_int64(), c_int64(), c_int64(), c_int()
items, result, mean = POINTER(c_int64)(), Result(), c_double()
start = time.monotonic()
while True:
    call("progress", plugin, byref(steps), byref(epoch), byref(stop))
    if stop.value or steps.value >= last_step:
        break
    call("next_batch", plugin, byref(items), byref(count))
    if count.value < 0:
        continue
    value = 0.0
    if count.value > 0:
        rows = torch.tensor(items[: count.value], device=inputs.device)
        call("begin_forward", plugin)
        loss = loss_of(inputs.index_select(0, rows))
        call("end_forward", plugin)
        call("backward", plugin, held(loss), count)
        value = loss.item()
    call("set_lr", plugin, 0, c_double(0.1 / (100 + steps.value)))
    call("step", plugin)
    call("step_result", plugin, byref(result))
    call("world_mean", world, b"loss", c_double(value), count, byref(mean))
if rank.value == 0:
    print(f"{mean.value:.9f} {result.norm:.9f} {time.monotonic() - start:.3f}")
call("save", plugin, folder, b"{}")
call("close", byref(plugin))
call("world_close", byref(world))
