"""The peers' ways to train a model on several ranks. Each gives the three phases of a step."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

# Forward, backward, and the tail, which returns the gradient's norm.
Phases = tuple[Callable[..., torch.Tensor], Callable[[torch.Tensor], Any], Callable[[], Any]]


def clipped_adam(model: torch.nn.Module, lr: float) -> Callable[[], torch.Tensor]:
    """Neither fp32 nor bf16 needs a GradScaler, and PyTorch is faster without one."""
    parameters = list(model.parameters())
    optimizer = torch.optim.Adam(parameters, lr, fused=True)

    def tail() -> torch.Tensor:
        norm = torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return norm

    return tail


def ddp(module: torch.nn.Module, job: dict[str, Any], device: torch.device) -> Phases:
    model = torch.nn.parallel.DistributedDataParallel(
        module,
        find_unused_parameters=job["workload"] != "stock_layers",
        gradient_as_bucket_view=True,
    )
    run = torch.compile(model, **job["compile"]) if "compile" in job else model

    def forward(*batch: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=job["half"]):
            return run(*batch)

    return forward, torch.Tensor.backward, clipped_adam(model, job["lr"])


def fsdp2(model: torch.nn.Module, job: dict[str, Any], device: torch.device) -> Phases:
    """`one_group` shards only the root, which is faster but holds all gradients in backward."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(torch.bfloat16)
    for group in [model] if job.get("one_group") else [*model.encoder.layers, model]:
        fully_shard(group, mesh=mesh, reshard_after_forward=False, mp_policy=policy)
    return model, torch.Tensor.backward, clipped_adam(model, job["lr"])


def sum_in_shared_memory(backend: Any) -> None:
    """DeepSpeed builds this operator for every job, but by itself calls it only in inference."""
    if backend.shm_comm_op is None:
        sys.exit("DeepSpeed has not built its shared-memory operator")
    over_sockets = backend.all_reduce

    def all_reduce(tensor: torch.Tensor, op: Any, group: Any, async_op: bool) -> Any:
        if op.name == "SUM" and tensor.is_floating_point() and not async_op:
            return backend.inference_all_reduce(tensor, op, group)
        return over_sockets(tensor, op, group, async_op)

    backend.all_reduce = all_reduce
    # All ranks have mapped the operator's files, which it would leave behind.
    dist.barrier()
    owner = f"{os.getuid()}_{os.environ['MASTER_ADDR']}_{os.environ['MASTER_PORT']}"
    Path(f"/dev/shm/deepspeed_allreduce_buffer_{owner}_{dist.get_rank()}").unlink()


def zero2(model: torch.nn.Module, job: dict[str, Any], device: torch.device) -> Phases:
    """On a CPU, `contiguous_gradients` and `check_grad_overflow` would both slow DeepSpeed down."""
    # Without LOCAL_SIZE, the operator takes the ranks to be on different hosts.
    os.environ.update(DS_ACCELERATOR=device.type, LOCAL_SIZE=os.environ["WORLD_SIZE"])
    import deepspeed

    on_cpu = device.type == "cpu"
    # The operator adds bf16 only with AVX-512, and would leave it to Gloo.
    needs_fp32 = on_cpu and torch.backends.cpu.get_cpu_capability() == "AVX2"
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "bf16": {"enabled": True, "check_grad_overflow": False},
        "communication_data_type": "fp32" if needs_fp32 else "bf16",
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": 2, "contiguous_gradients": not on_cpu},
    }
    optimizer = torch.optim.Adam(model.parameters(), job["lr"], fused=True)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    if on_cpu:
        sum_in_shared_memory(deepspeed.comm.comm.cdb)

    def tail() -> torch.Tensor:
        engine.step()
        return engine.get_global_grad_norm()

    return engine, engine.backward, tail


WRAPPERS = {"pytorch": ddp, "compiled": ddp, "fsdp2": fsdp2, "deepspeed": zero2}
