"""Times Lockstep beside PyTorch and stock LibTorch, and writes summary.json and summary.md.

A tail is the end of a step on one rank, from loss-scaled gradients to new weights: it unscales,
checks, clips, runs Adam and clears. A step is forward, backward with its reduction, clipping and
Adam, on 2 ranks with one clip each. Each rank has one thread. A speed-up is the peer's time over
Lockstep's in the same round.

PyTorch runs the model in peer/flowavenet.py, as peer/wrappers.py sets it up. Stock LibTorch runs
our own C++ model, so the keys that end in _vs_libtorch show what the plugin alone gains.
"""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from bench import (
    COMPACT,
    HERE,
    MEDIUM,
    NARROW,
    PAPER,
    REMAINDER,
    SMALL,
    WAVEGLOW,
    Bench,
    Results,
    column,
    speed_up,
)
from contenders import Contender, Sample, WorkerError, alternate, interleave, ratio, spread
from gpu_counts import gpu_counts
from less_memory import LESS_MEMORY_SUITES
from registers import update_usage
from report import as_markdown
from same_bits import SAME_BITS_SUITES
from targets import TARGETS, judge

# Pass 1 reads a gradient. Pass 2 reads it again, and reads and writes a weight and two moments.
FP32_BYTES_PER_ELEMENT = 4 + 4 + 2 * 3 * 4
STREAMS = ("sum", "copy", "scale", "add")

CHECK_SKIPPED = 77


def bandwidth(tails: list[Sample], memory: list[Sample]) -> dict[str, Any]:
    """The fp32 tail's bytes a second, over those of the fastest streaming loop in its round."""
    reached = [FP32_BYTES_PER_ELEMENT * s["elements"] / s["seconds"] for s in tails]
    streams = {name: column(memory, name) for name in STREAMS}
    fastest = max(streams, key=lambda name: streams[name]["value"])
    fractions = [rate / s[fastest] for rate, s in zip(reached, memory, strict=True)]
    return spread(fractions) | {"bytes_per_second": streams | {"lockstep": spread(reached)}}


def tail(key: str, model: dict[str, int], half: bool, bench: Bench) -> Results:
    """On a GPU a tail starts on an idle device, so its time includes the host's bookkeeping.

    Training hides that behind backward, so the `queued` keys time the tail behind other work.
    """
    sides = ["lockstep", "pytorch"] + ([] if half else ["libtorch"])
    contenders = {side: bench.contender(side, "tail", model=model, half=half) for side in sides}
    if key == "tail_paper_fp32":
        contenders["memory"] = bench.contender("lockstep", "bandwidth", elements=1 << 28)
        if bench.device == "cuda":
            contenders["queued"] = bench.contender("lockstep", "tail", model=model, queued=True)
    if half:
        contenders["compact"] = bench.contender(
            "lockstep", "tail", 1, model=model, half=True, **COMPACT
        )
    samples = bench.race(contenders, 11 if model is PAPER else 41)
    if len({samples[side][0]["elements"] for side in sides}) != 1:
        raise WorkerError(f"the contenders in {key} update different numbers of elements")

    results = {key: speed_up(samples, "pytorch")}
    if not half:
        results[f"{key}_vs_libtorch"] = speed_up(samples, "libtorch")
    if "compact" in samples:
        compact = samples | {"lockstep": samples["compact"], "full": samples["lockstep"]}
        results["tail_paper_compact"] = speed_up(compact, "pytorch")
        results["tail_paper_compact_vs_full"] = speed_up(compact, "full")
    if "memory" in samples:
        results["tail_bandwidth_fraction"] = bandwidth(samples["lockstep"], samples["memory"])
    if "queued" in samples:
        results["queued_bandwidth_fraction"] = bandwidth(samples["queued"], samples["memory"])
        results["queued_tail_seconds"] = column(samples["queued"], "seconds")
    return results


def rules(bench: Bench) -> Results:
    """The other fused rules: their tails at O2 over Adam's, and how a save grows with tensors."""
    tails = {
        name: bench.contender("lockstep", "tail", model=MEDIUM, half=True, optimizer=name)
        for name in ("adam", "rmsprop", "lamb")
    }
    samples = bench.race(tails, 11)
    results = {
        f"tail_{name}_time": ratio(samples[name], samples["adam"]) for name in ("rmsprop", "lamb")
    }
    few = 23 if bench.smoke else 2307
    job: dict[str, Any] = {"optimizer": "rmsprop", "blocking": True}
    savers = {
        name: bench.contender("lockstep", "saves", tensors=count, **job)
        for name, count in (("few", few), ("many", 10 * few))
    }
    samples = bench.race(savers, 7, 1)
    return results | {"save_rmsprop_tenfold_time": ratio(samples["many"], samples["few"])}


def peaks(bench: Bench) -> Results:
    """The peak memory of a `paper` step at O2, with each form of the state. Nothing is timed."""
    results = {}
    for name, form in (("o2", {}), ("remainder", REMAINDER), ("compact", COMPACT)):
        job: dict[str, Any] = {"model": PAPER, "frames": 62, "half": True} | form
        samples = interleave({"": bench.contender("lockstep", "step", bench.ranks, **job)}, 1, 1)
        results[f"step_paper_{name}_peak_bytes"] = column(samples[""], "peak_bytes")
    return results


def product_fraction(steps: list[Sample], half: bool, bench: Bench) -> dict[str, Any]:
    """The share of a step that its matrix products would take at the speed of a large one."""
    plain = bench.contender("lockstep", "products", bench.ranks, half=half, elements=1 << 22)
    rate = column(bench.race({"": plain}, 7, 2)[""], "flops_per_second")
    fractions = [s["flops"] / rate["value"] / s["seconds"] for s in steps]
    return spread(fractions) | {"flops": steps[0]["flops"], "flops_per_second": rate}


def step(key: str, model: dict[str, int], frames: int, half: bool, bench: Bench) -> Results:
    """`step_host_bound` has almost no arithmetic, so it stands in for the host of a GPU.

    `overlap_fraction` is the share of the gradients' bytes whose last send began before the last
    gradient was computed. Peak memory on a CPU is the resident size, libraries included.
    """
    overlap = key == "step_paper_fp32" and bench.ranks > 1
    job = {"model": model, "frames": frames, "half": half, "overlap": overlap}
    sides = ["pytorch", "lockstep", "libtorch"] + (["compiled"] if model is SMALL else [])
    contenders = {side: bench.contender(side, "step", bench.ranks, **job) for side in sides}
    if model is PAPER and bench.device == "cpu" and not bench.smoke:
        # The heap still grows in the second step, and the plugin checks for edits until the third.
        samples = alternate(contenders, rounds=4, warm_up=3)
    else:
        samples = bench.race(contenders, 21)
    results = {key: speed_up(samples, "pytorch")}
    results |= {f"{key}_vs_{peer}": speed_up(samples, peer) for peer in sides[2:]}
    peak = {side: max(s["peak_bytes"] for s in samples[side]) for side in samples}
    results[f"{key}_peak_memory"] = spread([peak["lockstep"] / peak["pytorch"]])
    if key != "step_host_bound":
        results[f"{key}_product_fraction"] = product_fraction(samples["lockstep"], half, bench)
    if overlap:
        results["overlap_fraction"] = column(samples["lockstep"], "overlap")
    return results


def stock_layers(bench: Bench) -> Results:
    """A transformer of torch::nn's layers with almost no arithmetic, against bf16 autocast."""
    sides = {"pytorch": ("pytorch", True), "o1": ("lockstep", False), "o2": ("lockstep", True)}
    samples = bench.race(
        {
            name: bench.contender(side, "stock_layers", bench.ranks, half=half)
            for name, (side, half) in sides.items()
        },
        201,
    )
    return {
        f"step_stock_layers_{level}": speed_up(samples | {"lockstep": samples[level]}, "pytorch")
        for level in ("o1", "o2")
    }


def loss_scale(bench: Bench) -> Results:
    """What an fp16 step adds: the scale, and the checks that keep it from the host's code.

    Both sides compute in bf16, so that their operators are the same. A step of many graph nodes and
    almost no arithmetic is the worst case. Two processes of one kind differ by about a percent, so
    the figure is over several pairs.
    """
    pair = {
        name: bench.contender("lockstep", "stock_layers", bench.ranks, half=True, scaled=scaled)
        for name, scaled in (("on", True), ("off", False))
    }
    races = [bench.race(pair, 301) for _ in range(1 if bench.smoke else 9)]
    return {"loss_scale_step_time": spread([ratio(r["on"], r["off"])["value"] for r in races])}


def captured(key: str, peer: str, bench: Bench) -> Results:
    """A `paper` step at O2 with two clips, which is where a GPU would wait for its host."""
    job = {"model": PAPER, "frames": 62, "batch": 2, "half": True}
    contenders = {
        "lockstep": bench.contender("lockstep", "step", bench.ranks, capture=True, **job),
        peer: bench.contender(peer, "step", bench.ranks, **job),
        "uncaptured": bench.contender("lockstep", "step", bench.ranks, **job),
    }
    # Past the warm-up of a capture, even at toy sizes.
    samples = interleave(contenders, *((2, 4) if bench.smoke else (21, 12)))
    gain = speed_up(samples, "uncaptured")
    return {key: speed_up(samples, peer), "step_captured_vs_uncaptured": gain}


def waveglow(bench: Bench) -> Results:
    """NVIDIA's shape: width 512 and 10 segments, here of 7,936 samples rather than 8,000."""
    job = {"model": WAVEGLOW | {"width": 512}, "frames": 31, "batch": 10, "half": True}
    contender = bench.contender("lockstep", "step", bench.ranks, capture=True, **job)
    samples = bench.race({"": contender}, 11)[""]
    rates = [s["audio_samples"] / s["seconds"] for s in samples]
    return {"waveglow_samples_per_second": spread(rates)}


def operators(bench: Bench) -> Results:
    """The launches of a `paper` step at O2. They do not depend on its length, so it is short."""
    results = {}
    for name, model in (("flowavenet", PAPER), ("waveglow", WAVEGLOW)):
        job = {"model": model, "frames": 1, "half": True, "count": True}
        counter = bench.contender("lockstep", "step", bench.ranks, **job)
        results[f"operators_{name}"] = column(interleave({"": counter}, 1, 3)[""], "launches")
    return results


def overheads(bench: Bench) -> Results:
    """The control channel is timed with one tiny tensor, and the bookkeeping with many."""

    def tensors(count: int) -> Contender:
        return bench.contender("lockstep", "bookkeeping", bench.ranks, tensors=count)

    few = 23 if bench.smoke else 2307
    samples = bench.race({"one": tensors(1), "few": tensors(few), "many": tensors(10 * few)}, 41)
    sums = bench.race({"paper": bench.contender("lockstep", "checksums", model=PAPER)}, 7, 1)
    times = {
        str(count): column(samples[name], "seconds")
        for name, count in (("few", few), ("many", 10 * few))
    }
    return {
        "control_seconds": column(samples["one"], "seconds"),
        "tail_bookkeeping_seconds": column(samples["few"], "tail"),
        "tail_bookkeeping_over_control": spread(
            [a["tail"] / b["seconds"] for a, b in zip(samples["few"], samples["one"], strict=True)]
        ),
        "checksum_paper_seconds": column(sums["paper"], "seconds"),
        "tensors_tenfold_time": ratio(samples["many"], samples["few"]) | {"seconds": times},
    }


def state(bench: Bench) -> Results:
    """What the fullest rank holds between steps at O2, in bytes a parameter.

    That is the growth of its heap from building the `paper` model and stepping it with Adam.
    """
    results = {}
    for name, ranks, form in (
        ("unsharded", 2, {}),
        ("sharded_2", 2, {}),
        ("sharded_3", 3, {}),
        ("remainder", 2, REMAINDER),
        ("remainder_sharded_2", 2, REMAINDER),
        ("compact", 2, COMPACT),
        ("compact_sharded_2", 2, COMPACT),
    ):
        job = {"model": PAPER, "sharded": name[-1].isdigit(), "device": "cpu"} | form
        samples = bench.race({"": bench.contender("lockstep", "state", ranks, **job)}, 1, 0)[""]
        results[f"state_bytes_{name}"] = spread([s["held_bytes"] / s["elements"] for s in samples])
    return results


def saves(bench: Bench) -> Results:
    """A background save's stall over one memcpy of the state, and over PyTorch's."""

    def saver(side: str = "lockstep", /, **job: bool) -> Contender:
        return bench.contender(side, "saves", bench.ranks, model=MEDIUM, **job)

    sharded = {"half": True, "sharded": True}
    results = {}
    for key, job in (
        ("", {}),
        ("_o2", {"half": True}),
        ("_compact", {"half": True} | COMPACT),
        ("_sharded", sharded),
    ):
        samples = bench.race({"": saver(**job)}, 5, 1)[""]
        stalls = [s["seconds"] / s["copy_seconds"] for s in samples]
        results[f"save_stall_copies{key}"] = spread(stalls) | {
            name: column(samples, name) for name in ("seconds", "state_bytes")
        }
    both = bench.race({"lockstep": saver(**sharded), "pytorch": saver("pytorch")}, 9, 1)
    results["save_stall_vs_dcp"] = ratio(both["pytorch"], both["lockstep"])
    blocking = bench.race({"": saver(blocking=True, **sharded)}, 5, 1)[""]
    results["save_sharded_seconds"] = column(blocking, "seconds")
    keepers = {
        name: bench.contender("lockstep", "saves", tensors=4, blocking=True, kept=kept)
        for name, kept in (("few", 1), ("many", 6 if bench.smoke else 600))
    }
    kept = bench.race(keepers, 41, 1)
    return results | {"save_beside_600_time": ratio(kept["many"], kept["few"])}


def restarts(bench: Bench) -> Results:
    """Peak resident memory over that of the steps, in a first process and in one that resumes."""
    peaks: dict[str, dict[str, float]] = {"save": {}, "resume": {}, "end": {}}
    results: Results = {}
    half = {"half": True}
    for name, job in (
        ("plain", {}),
        ("o2", half),
        ("compact", half | COMPACT),
        ("sharded", half | {"sharded": True}),
        ("compact_sharded", half | COMPACT | {"sharded": True}),
    ):
        with tempfile.TemporaryDirectory() as folder:
            run = bench.contender(
                "lockstep", "restart", bench.ranks, model=MEDIUM, folder=folder, **job
            )
            first, second = (interleave({"": run}, 1, 0)[""][0] for _ in range(2))
        for phase, ratios in peaks.items():
            ratios[name] = (second if phase == "resume" else first)[f"{phase}_bytes"] / first[
                "step_bytes"
            ]
        if name == "sharded":
            share = (second["read_bytes"] - second["weight_bytes"]) / second["state_bytes"]
            results["resume_read_fraction"] = spread([share])
            results["resume_read_shares"] = spread([share * bench.ranks])
            results["resume_sharded_seconds"] = spread([second["seconds"]])
    return results | {
        f"{phase}_peak_over_step": spread([max(ratios.values())]) | ratios
        for phase, ratios in peaks.items()
    }


def rescue(bench: Bench) -> Results:
    """A step with rescue checkpoints on, over one without. Many tiny tensors are the worst case."""
    job = {"model": PAPER | {"width": 4}, "frames": 1}
    with tempfile.TemporaryDirectory() as folder:
        samples = bench.race(
            {
                name: bench.contender("lockstep", "step", bench.ranks, rescue=root, **job)
                for name, root in (("on", folder), ("off", ""))
            },
            201,
        )
    return {"rescue_step_time": ratio(samples["on"], samples["off"])}


def passes(bench: Bench) -> Results:
    """The kernels alone, under Google Benchmark, which shuffles the repetitions."""
    command = [
        str(bench.programs / "lockstep-bench-passes"),
        "--benchmark_format=json",
        f"--benchmark_repetitions={1 if bench.smoke else 3}",
        "--benchmark_enable_random_interleaving",
    ]
    output = subprocess.check_output(command, env=os.environ | {"OMP_NUM_THREADS": "1"})
    runs = [run for run in json.loads(output)["benchmarks"] if run["run_type"] == "iteration"]

    def times(name: str) -> list[Sample]:
        return [{"seconds": r["real_time"] / 1e3} for r in runs if r["name"].startswith(name)]

    return {
        f"passes_{dtype}": speed_up(
            {"lockstep": times(f"two_passes/{dtype}"), "fused": times(f"libtorch_fused/{dtype}")},
            "fused",
        )
        for dtype in ("fp32", "bf16", "fp16")
    }


def registers(bench: Bench) -> Results:
    """What ptxas gave Adam's kernels for an H100. This needs no GPU."""
    usages = update_usage(bench.programs / "lockstep-bench-passes")
    if not usages:
        print("bench: the build has no sm_90 code, so registers are left out", file=sys.stderr)
    results = {}
    for key, usage in usages.items():
        results[key] = spread([usage.registers])
        results[f"{key}_spilled_bytes"] = spread([usage.stack_bytes])
    return results


def counts(bench: Bench) -> Results:
    """What a captured `paper` step asks of a GPU, counted on the simulated one."""
    if not (bench.programs / "lockstep-simulate").exists():
        print("bench: there is no lockstep-simulate, so its counts are left out", file=sys.stderr)
        return {}
    found = gpu_counts(bench.programs, "toy" if bench.smoke else "flowavenet")
    return {key: spread([value]) for key, value in found.items()}


SUITES: dict[str, Callable[[Bench], Results]] = {
    "tail_paper_fp32": partial(tail, "tail_paper_fp32", PAPER, False),
    "tail_paper_o2": partial(tail, "tail_paper_o2", PAPER, True),
    "tail_narrow_fp32": partial(tail, "tail_narrow_fp32", NARROW, False),
    "operators": operators,
    "step_host_bound": partial(step, "step_host_bound", PAPER | {"width": 4}, 1, False),
    "step_stock_layers": stock_layers,
    "loss_scale": loss_scale,
    "step_small_fp32": partial(step, "step_small_fp32", SMALL, 16, False),
    "step_small_half": partial(step, "step_small_half", SMALL, 16, True),
    "step_paper_fp32": partial(step, "step_paper_fp32", PAPER, 62, False),
    "step_paper_half": partial(step, "step_paper_half", PAPER, 62, True),
    "overheads": overheads,
    "rules": rules,
    "state": state,
    "peaks": peaks,
    **LESS_MEMORY_SUITES,
    **SAME_BITS_SUITES,
    "saves": saves,
    "restarts": restarts,
    "rescue": rescue,
    "passes": passes,
    "registers": registers,
    "counts": counts,
}

# These would take a CPU hours, and a replay is no faster there.
GPU_SUITES: dict[str, Callable[[Bench], Results]] = {
    "step_captured": partial(captured, "step_captured", "pytorch"),
    "waveglow": waveglow,
    "step_compiled": partial(captured, "step_captured_vs_compiled", "compiled"),
}


def describe_machine() -> dict[str, Any]:
    script = (
        "import json, torch; print(json.dumps({'torch': torch.__version__, 'gpus':"
        " [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]}))"
    )
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    return json.loads(subprocess.check_output([sys.executable, "-c", script])) | {
        "cpu": names[0] if names else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
    }


def default_suites(device: str, smoke: bool) -> list[str]:
    if device == "cuda":
        return list(SUITES | GPU_SUITES)
    if smoke or "bf16" in Path("/proc/cpuinfo").read_text():
        return list(SUITES)
    # The peers would take hours over their emulation, and the ratio would say nothing.
    print("bench: this CPU has no bf16 instructions, so half steps are left out", file=sys.stderr)
    return [name for name in SUITES if not name.endswith("_half")]


def others_cpu_seconds() -> float:
    """The user time of all processes on the machine, less that of our finished workers."""
    user, nice = Path("/proc/stat").read_text().split()[1:3]
    ours = os.times()
    return (int(user) + int(nice)) / os.sysconf("SC_CLK_TCK") - ours.user - ours.children_user


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, required=True, help="the folder of the built programs")
    parser.add_argument("--out", type=Path, required=True, help="the folder to write to")
    parser.add_argument("--device", choices=list(TARGETS), help="default: cuda if there is a GPU")
    parser.add_argument("--only", nargs="+", choices=list(SUITES | GPU_SUITES))
    parser.add_argument("--smoke", action="store_true", help="toy sizes, to test the benchmarks")
    arguments = parser.parse_args()

    machine = describe_machine()
    device = arguments.device or ("cuda" if machine["gpus"] else "cpu")
    if device == "cuda" and not machine["gpus"]:
        parser.error("PyTorch finds no GPU; pass --device cpu")
    if not arguments.smoke:
        check = subprocess.run([sys.executable, "-Wignore", str(HERE / "peer" / "check.py")])
        if check.returncode not in (0, CHECK_SKIPPED):
            sys.exit("bench: the PyTorch model is wrong, so it is no peer")
    # Ranks that shared a GPU would time each other.
    ranks = min(2, len(machine["gpus"])) if device == "cuda" else 2
    bench = Bench(arguments.bin.resolve(), device, ranks, arguments.smoke)
    run: dict[str, Any] = {"device": device, "ranks": ranks, "smoke": bench.smoke, "suites": {}}
    summary: Results = {"run": machine | run}

    arguments.out.mkdir(parents=True, exist_ok=True)
    failed = []
    suites = SUITES | GPU_SUITES
    for name in arguments.only or default_suites(device, bench.smoke):
        print(f"bench: {name}", file=sys.stderr, flush=True)
        start, others = time.monotonic(), others_cpu_seconds()
        try:
            for key, result in suites[name](bench).items():
                judged = "value" in result and not bench.smoke
                summary[key] = result | (judge(key, result["value"], device) if judged else {})
        except (WorkerError, OSError, subprocess.SubprocessError) as error:
            print(f"bench: {name} failed: {error}", file=sys.stderr)
            failed.append(name)
        seconds = time.monotonic() - start
        busy = max(others_cpu_seconds() - others, 0) / seconds
        summary["run"]["suites"][name] = {"seconds": seconds, "cores_busy_with_other_work": busy}
        # Written as it grows, so that a run cut short keeps what it has.
        (arguments.out / "summary.json").write_text(json.dumps(summary, indent=2) + "\n")
        (arguments.out / "summary.md").write_text(as_markdown(summary))
    print(as_markdown(summary))
    if failed:
        print(f"bench: no result for {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
