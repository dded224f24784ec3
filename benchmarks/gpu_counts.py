"""Counts what a captured training step asks of a GPU, on the simulated one. Nothing is timed.

It traces one replay and its tail. The step is too large to interpret whole, so SAMPLED_BLOCKS
evenly spread blocks of each launch run, and their bytes are scaled to the whole grid. Matrix
products are not computed. The numbers of blocks and nodes are exact. It needs about 12 GB of
memory.
"""

import argparse
import json
import math
import tempfile
from pathlib import Path
from typing import Any

from contenders import Contender, Job, WorkerError, interleave

Work = dict[str, Any]

FLOWAVENET = {"blocks": 8, "flows": 6, "layers": 2, "split_every": 4, "width": 256}
STEPS: dict[str, Job] = {
    "flowavenet": {"model": FLOWAVENET, "frames": 62, "batch": 8},
    "waveglow": {"model": {"flows": 12, "layers": 8, "width": 256}, "frames": 62, "batch": 8},
    "toy": {"model": FLOWAVENET | {"blocks": 2, "flows": 2, "width": 8}, "frames": 8, "batch": 2},
}

# A prime, so that the blocks do not all lie at the same place in their rows.
SAMPLED_BLOCKS = 31
# The worker runs this operator before the pass that is counted, and before and after its tail.
MARK = "aten::erfinv"
PRODUCTS = {"aten::mm", "aten::bmm", "aten::addmm", "aten::addmm_"}
ELEMENT_BYTES = {"BFloat16": 2, "Half": 2, "Float": 4, "Double": 8}
LARGE_BYTES = 1e6
WIDE_BYTES = 16


def trace_step(programs: Path, step: Job) -> list[Work]:
    job = {"side": "lockstep", "workload": "step", "device": "cuda", "lr": 1e-4}
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder) / "trace"
        command = [str(programs / "lockstep-simulate"), "--gpus", "1", "--trace", str(trace)]
        command += ["--sample", str(SAMPLED_BLOCKS), "--", str(programs / "lockstep-bench-worker")]
        worker = Contender(command, job | step | {"half": True, "capture": True, "marked": True})
        interleave({"": worker}, rounds=1, warm_up=0)
        return [json.loads(line) for line in trace.read_text().splitlines()]


def operator_of(work: Work) -> str:
    return str(work["name"]).partition(".")[0]


def flops(product: Work) -> int:
    """The factors follow any addend."""
    adds = operator_of(product).startswith("aten::addmm")
    left, right = product["tensors"][adds : adds + 2]
    return int(2 * math.prod(left["sizes"]) * right["sizes"][-1])


def is_aligned(tensor: Work) -> bool:
    """Whether a matrix suits tensor cores. A batch may have any number of them."""
    counts = [*tensor["sizes"][-2:], *(stride for stride in tensor["strides"] if stride != 1)]
    size = ELEMENT_BYTES[tensor["dtype"]]
    return tensor["address"] == 0 and all(count * size % WIDE_BYTES == 0 for count in counts)


def summarize(trace: list[Work]) -> dict[str, float]:
    """Blocks and wide accesses are those of our own kernels, the tail's included.

    `elementwise_gigabytes` leaves out the tail, the products, and the sums that a product adds to.
    """
    marks = [place for place, work in enumerate(trace) if operator_of(work) == MARK]
    if len(marks) != 3:
        raise WorkerError(f"the trace has {len(marks)} marks, and should have 3")
    passes, tail = trace[marks[0] + 1 : marks[1]], trace[marks[1] + 1 : marks[2]]
    ours = [work for work in passes + tail if work["kind"] == "kernel"]
    products = [work for work in passes if operator_of(work) in PRODUCTS]
    others = [work for work in passes if operator_of(work) not in PRODUCTS]
    aligned = [work for work in products if all(map(is_aligned, work["tensors"]))]
    large = [work for work in ours if work["bytes"] > LARGE_BYTES]
    return {
        "fewest_blocks": min(work["blocks"] for work in large or ours),
        "wide_access_fraction": sum(w["wide_bytes"] for w in ours) / sum(w["bytes"] for w in ours),
        "elementwise_gigabytes": sum(work["bytes"] for work in others) / 1e9,
        "graph_nodes": sum(work["nodes"] for work in passes if work["kind"] == "graph"),
        "aligned_product_fraction": sum(map(flops, aligned)) / sum(map(flops, products)),
    }


def gpu_counts(programs: Path, step: str = "flowavenet") -> dict[str, float]:
    """The counts of one of STEPS at O2 in bf16. `programs` is the build's bin folder."""
    return summarize(trace_step(programs, STEPS[step]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, default=Path("build/bin"))
    parser.add_argument("--step", choices=STEPS, default="flowavenet")
    arguments = parser.parse_args()
    print(json.dumps(gpu_counts(arguments.bin, arguments.step), indent=2))
