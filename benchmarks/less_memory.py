"""What recomputation, sharded gradients and compact moments save, and what they cost."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

from bench import COMPACT, PAPER, Bench, Results, column, speed_up
from contenders import Contender, WorkerError, alternate, interleave, spread

# 6.3 million parameters.
TRANSFORMER_WIDTH = 256


def paper_step(bench: Bench, recompute: bool, clips: int = 1) -> Contender:
    job = {"model": PAPER, "frames": 62, "batch": clips, "recompute": recompute}
    return bench.contender("lockstep", "step", bench.ranks, **job)


def peak_bytes(contender: Contender, steps: int) -> float:
    return interleave({"": contender}, 1, steps - 1)[""][0]["peak_bytes"]


def recompute_peak(key: str, bench: Bench) -> Results:
    """Over as many steps as the peak of `step_paper_fp32` is."""
    return {key: spread([peak_bytes(paper_step(bench, True), 5)])}


def recompute_time(key: str, bench: Bench) -> Results:
    steps = {"lockstep": paper_step(bench, False), "recomputed": paper_step(bench, True)}
    alone = bench.device == "cpu" and not bench.smoke
    samples = alternate(steps, rounds=4, warm_up=3) if alone else bench.race(steps, 21)
    return {key: speed_up(samples, "recomputed")}


def recompute_clip(key: str, bench: Bench) -> Results:
    """What each further clip adds to the peak, from new processes with three clips and with one."""

    def per_clip(recompute: bool) -> float:
        one, three = (peak_bytes(paper_step(bench, recompute, clips), 2) for clips in (1, 3))
        return (three - one) / 2

    recomputed, plain = per_clip(True), per_clip(False)
    return {
        key: spread([recomputed]),
        "plain_clip_bytes": spread([plain]),
        # At toy sizes a clip may add nothing.
        "recompute_clip_fraction": spread([recomputed / max(plain, 1)]),
    }


def sharded_state(form: dict[str, bool], key: str, bench: Bench) -> Results:
    """What the fullest of 8 ranks holds at O2, in bytes a parameter.

    The `_resident` twin is the second step's peak resident size, less that before the model.
    """
    job: dict[str, Any] = {"model": PAPER, "shard_gradients": True, "device": "cpu"} | form
    sample = interleave({"": bench.contender("lockstep", "state", 8, **job)}, 1, 1)[""][0]
    return {
        key: spread([sample["held_bytes"] / sample["elements"]]),
        f"{key}_resident": spread([sample["resident_bytes"] / sample["elements"]]),
    }


def traffic(key: str, bench: Bench) -> Results:
    """A step's TCP bytes, heartbeats included, over those of an all-reduce of its gradients."""
    job = {"model": PAPER, "shard_gradients": True, "device": "cpu"}
    samples = bench.race({"": bench.contender("lockstep", "traffic", 2, **job)}, 3)[""]
    amounts = {name: column(samples, name) for name in ("step_bytes", "all_reduce_bytes")}
    return {key: spread([s["step_bytes"] / s["all_reduce_bytes"] for s in samples]) | amounts}


def sharded_step(peer: str, key: str, bench: Bench) -> Results:
    """All sides compute in bf16, keep fp32 masters, clip by the global norm and use a fused Adam.

    A processor without bf16 instructions emulates every side's products, which draws the ratio
    towards 1.
    """
    job = {"width": TRANSFORMER_WIDTH, "half": True, "shard_gradients": True}
    side = partial(bench.contender, workload="stock_layers", ranks=bench.ranks, **job)
    contenders = {"lockstep": side("lockstep"), peer: side(peer)}
    if peer == "fsdp2":
        contenders["one_group"] = side(peer, one_group=True)
    samples = bench.race(contenders, 41)
    results = {key: speed_up(samples, peer)}
    if "one_group" in samples:
        results[f"{key}_one_group"] = speed_up(samples, "one_group")
    return results


def compact_tail(peer: str, key: str, bench: Bench) -> Results:
    """The peer has fp32 weights alone, which spares it the copies to and from half ones."""
    contenders = {
        "lockstep": bench.contender("lockstep", "tail", 1, model=PAPER, half=True, **COMPACT),
        peer: bench.contender(peer, "tail", model=PAPER, half=False),
    }
    samples = bench.race(contenders, 11)
    if samples["lockstep"][0]["elements"] != samples[peer][0]["elements"]:
        raise WorkerError(f"the contenders in {key} update different numbers of elements")
    return {key: speed_up(samples, peer)}


def if_installed(
    peer: str, suite: Callable[[str, str, Bench], Results], key: str, bench: Bench
) -> Results:
    if find_spec(peer) is None:
        return {key: {"skipped": f"{peer} is not installed"}}
    return suite(peer, key, bench)


BY_KEY: dict[str, Callable[[str, Bench], Results]] = {
    "step_paper_recompute_peak_bytes": recompute_peak,
    "step_recompute_time": recompute_time,
    "recompute_clip_bytes": recompute_clip,
    "state_bytes_zero2_8": partial(sharded_state, {}),
    "state_bytes_zero2_compact_8": partial(sharded_state, COMPACT),
    "sharded_traffic": traffic,
    "step_sharded_vs_fsdp2": partial(sharded_step, "fsdp2"),
    "step_sharded_vs_deepspeed": partial(if_installed, "deepspeed", sharded_step),
    "tail_compact_vs_bitsandbytes": partial(if_installed, "bitsandbytes", compact_tail),
}
LESS_MEMORY_SUITES = {key: partial(suite, key) for key, suite in BY_KEY.items()}
