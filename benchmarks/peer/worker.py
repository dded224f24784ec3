"""PyTorch's side of the benchmarks. It speaks the protocol in ../contenders.py."""

import json
import os
import resource
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

import torch
import torch.distributed as dist
from flowavenet import Config, FloWaveNet
from wrappers import WRAPPERS

Job = dict[str, Any]
Sampler = Callable[[], dict[str, float]]


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def make_batch(job: Job, frames: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    audio = 0.1 * torch.randn(job.get("batch", 1), 1, frames * 256, device=device)
    return audio, torch.rand(audio.size(0), 80, frames, device=device)


def tail(job: Job, device: torch.device) -> Sampler:
    model = FloWaveNet(Config(**job["model"])).to(device)
    model(*make_batch({}, 2, device)).backward()
    used = [p for p in model.parameters() if p.grad is not None]
    if job["side"] == "bitsandbytes":
        from bitsandbytes.optim import Adam8bit

        optimizer = Adam8bit(model.parameters(), job["lr"])
    else:
        optimizer = torch.optim.Adam(model.parameters(), job["lr"], fused=True)
    scaler = torch.amp.GradScaler(device.type)
    scaler.scale(torch.ones((), device=device))

    # Gradients keep their memory from step to step, as bucket views do. Clearing frees nothing.
    grads = [p.grad for p in used]
    weights = [p.detach().bfloat16() for p in used] if job["half"] else []
    produced = [torch.empty_like(weight) for weight in weights] or grads
    values = [torch.randn_like(grad) * 64 for grad in produced]

    @torch.no_grad()
    def sample() -> dict[str, float]:
        torch._foreach_copy_(produced, values)
        for parameter, grad in zip(used, grads, strict=True):
            parameter.grad = grad
        start = now(device)
        if weights:
            torch._foreach_copy_(grads, produced)
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(used, 1.0, foreach=True)
        scaler.step(optimizer)
        scaler.update()
        if weights:
            torch._foreach_copy_(weights, used)
        optimizer.zero_grad()
        return {"seconds": now(device) - start, "elements": sum(p.numel() for p in used)}

    return sample


class Transformer(torch.nn.Module):
    """../worker/stock_layers.cpp has the same, with these sizes."""

    WORDS, HEADS, LAYERS = 32, 2, 12

    def __init__(self, width: int) -> None:
        super().__init__()
        layer = torch.nn.TransformerEncoderLayer(width, self.HEADS, 2 * width)
        self.embedding = torch.nn.Embedding(self.WORDS, width)
        self.encoder = torch.nn.TransformerEncoder(layer, self.LAYERS, enable_nested_tensor=False)
        self.head = torch.nn.Linear(width, self.WORDS)

    def forward(self, words: torch.Tensor) -> torch.Tensor:
        scores = self.head(self.encoder(self.embedding(words)))
        return torch.nn.functional.cross_entropy(scores.flatten(0, 1), words.flatten())


def meet(job: Job, device: torch.device) -> None:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{job['store']}", rank=rank, world_size=size)
    torch.manual_seed(rank)


def saves(job: Job, device: torch.device) -> Sampler:
    """The stall of async_save under FSDP2, with a state dict and staging memory that are reused."""
    from torch.distributed import checkpoint
    from torch.distributed._state_dict_utils import _create_cpu_state_dict
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    meet(job, device)
    model = FloWaveNet(Config(**job["model"])).to(device)
    fully_shard(model, mesh=init_device_mesh(device.type, (dist.get_world_size(),)))
    optimizer = torch.optim.Adam(model.parameters(), job["lr"])
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    group = dist.new_group(backend="gloo")
    writer = checkpoint.FileSystemWriter(f"{job['store']}-saved", cache_staged_state_dict=True)
    # The writer would pin that memory, which takes a GPU.
    writer.state_dict_cache = _create_cpu_state_dict(state, pin_memory=device.type == "cuda")

    def sample() -> dict[str, float]:
        dist.barrier()
        start = now(device)
        pending: Any = checkpoint.async_save(state, storage_writer=writer, process_group=group)
        seconds = time.perf_counter() - start
        pending.result()
        return {"seconds": seconds}

    return sample


def step(job: Job, device: torch.device) -> Sampler:
    meet(job, device)
    stock_layers = job["workload"] == "stock_layers"
    model = Transformer(job.get("width", 8)) if stock_layers else FloWaveNet(Config(**job["model"]))
    forward, backward, update = WRAPPERS[job["side"]](model.to(device), job, device)
    batch = (
        (torch.randint(Transformer.WORDS, (4, 2), device=device),)
        if stock_layers
        else make_batch(job, job["frames"], device)
    )

    def sample() -> dict[str, float]:
        dist.barrier()
        start = now(device)
        loss = forward(*batch)
        forward_end = time.perf_counter()
        backward(loss)
        backward_end = time.perf_counter()
        norm = update()
        end = now(device)
        if not norm.isfinite():
            sys.exit("the gradient is not finite, so this step's time means nothing")
        return {
            "seconds": end - start,
            "forward": forward_end - start,
            "backward": backward_end - forward_end,
            "tail": end - backward_end,
        }

    return sample


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def main() -> None:
    job = json.loads(sys.argv[1])
    device = torch.device(job["device"])
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    makers = {"tail": tail, "step": step, "stock_layers": step, "saves": saves}
    with redirect_stdout(sys.stderr):  # DeepSpeed logs to standard output
        sample = makers[job["workload"]](job, device)
    for _ in sys.stdin:
        print(json.dumps(sample() | {"peak_bytes": peak_bytes(device)}), flush=True)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
