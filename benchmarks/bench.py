"""What the suites share: the models' shapes, and how contenders are made and compared."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from contenders import Contender, Sample, Samples, interleave, ratio, spread

HERE = Path(__file__).resolve().parent
Results = dict[str, dict[str, Any]]

SMALL = {"blocks": 4, "flows": 2, "layers": 2, "split_every": 4, "width": 64}
PAPER = {"blocks": 8, "flows": 6, "layers": 2, "split_every": 4, "width": 256}
NARROW = PAPER | {"width": 32}
# 61 million parameters.
MEDIUM = PAPER | {"width": 104}
TOY = SMALL | {"blocks": 2, "width": 8}
# A model without blocks is a WaveGlow.
WAVEGLOW = {"flows": 12, "layers": 8, "width": 256}
TOY_WAVEGLOW = {"flows": 2, "layers": 2, "width": 8}

REMAINDER = {"compact_masters": True}
COMPACT = REMAINDER | {"compact_moments": True}


@dataclass(frozen=True)
class Bench:
    programs: Path
    device: str
    ranks: int
    smoke: bool

    def contender(self, side: str, workload: str, ranks: int = 1, **settings: Any) -> Contender:
        job: dict[str, Any] = {"side": side, "workload": workload, "device": self.device}
        job |= {"lr": 1e-4} | settings
        if self.smoke:
            toy = TOY if "blocks" in job.get("model", TOY) else TOY_WAVEGLOW
            job |= {"model": toy, "width": 8, "frames": 2, "elements": 1 << 16}
        if side == "compiled":
            # CUDA graphs are what a PyTorch user would pick on a GPU. A toy run only traces.
            mode = {"mode": "reduce-overhead"} if self.device == "cuda" else {}
            job["compile"] = {"backend": "eager"} if self.smoke else mode
        peer = [sys.executable, str(HERE / "peer" / "worker.py")]
        worker = [str(self.programs / "lockstep-bench-worker")]
        return Contender(worker if side in ("lockstep", "libtorch") else peer, job, ranks)

    def race(self, contenders: dict[str, Contender], rounds: int, warm_up: int = 12) -> Samples:
        """The default warm-up passes the checks that the plugin makes in its first ten steps."""
        return interleave(contenders, *((2, 1) if self.smoke else (rounds, warm_up)))


def column(samples: list[Sample], key: str) -> dict[str, float]:
    return spread([sample[key] for sample in samples])


def speed_up(samples: Samples, peer: str) -> dict[str, Any]:
    sides = {
        side: {key: column(samples[side], key) for key in samples[side][0]}
        for side in ("lockstep", peer)
    }
    rounds = len(samples[peer])
    return ratio(samples[peer], samples["lockstep"]) | {"rounds": rounds, "sides": sides}
