"""Trains with full and with compact state from the same seeds, and compares the held-out losses.

The check holds if the mean difference is smaller than the range of the full runs' losses.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SEEDS = (1, 2, 3)
FORMS = ("full", "compact")
ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}

Train = Callable[[argparse.Namespace, int, str], float]


def transformer(arguments: argparse.Namespace, seed: int, form: str) -> float:
    command = [arguments.bin / "lockstep-bench-transformer", str(seed), str(arguments.steps), form]
    return float(subprocess.check_output(command, env=ONE_THREAD))


def flowavenet(arguments: argparse.Namespace, seed: int, form: str) -> float:
    run = arguments.out / f"flowavenet-{form}-{seed}"
    # The rate falls to an eighth, or the last few steps' noise would hide any difference.
    options = (
        f"--preset small --opt-level O2 --dtype bf16 --batch-size {arguments.batch_size}"
        f" --held-out 4 --seed {seed} --steps {arguments.steps} --workers 0 --overwrite"
        f" --lr-decay-every {arguments.steps // 4} --validate-every 0 --sample-every 0"
    ).split() + (["--compact-masters", "--compact-moments"] if form == "compact" else [])
    command = [arguments.bin / "lockstep-vocoder", "train", "--data", arguments.data, "--out", run]
    subprocess.run(command + options, env=ONE_THREAD, check=True, stdout=subprocess.DEVNULL)
    return float(json.loads((run / "validation.jsonl").read_text().splitlines()[-1])["loss"])


def compare(train: Train, arguments: argparse.Namespace) -> bool:
    with ThreadPoolExecutor(arguments.jobs) as pool:
        runs = {(f, s): pool.submit(train, arguments, s, f) for s in SEEDS for f in FORMS}
        full, compact = ([runs[form, seed].result() for seed in SEEDS] for form in FORMS)
    difference = statistics.mean(compact) - statistics.mean(full)
    spread = max(full) - min(full)
    holds = abs(difference) < spread
    result = {"full": full, "compact": compact, "difference": difference, "range": spread}
    print(json.dumps({"model": train.__name__} | result | {"holds": holds}), flush=True)
    return holds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, required=True, help="the folder of the built programs")
    parser.add_argument("--out", type=Path, required=True, help="the folder for the runs")
    parser.add_argument("--data", type=Path, help="recordings; without them, only the transformer")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--batch-size", type=int, default=2, help="the vocoder's")
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time")
    arguments = parser.parse_args()
    models: list[Train] = [transformer, flowavenet] if arguments.data else [transformer]
    verdicts = [compare(train, arguments) for train in models]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
