"""What shares cost, and how soon a run goes on after it has lost a rank."""

import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from bench import SMALL, Bench, Results, speed_up
from contenders import WorkerError, spread

WAIT_LIMIT_SECONDS = 120


def shares_time(key: str, per_rank: int, bench: Bench) -> Results:
    """A step with shares, over one that accumulates as many micro-batches without them."""
    step = partial(bench.contender, "lockstep", "step", bench.ranks, model=SMALL, frames=16)
    contenders = {
        "lockstep": step(accumulation_steps=per_rank),
        "shares": step(shares=per_rank * bench.ranks),
    }
    return {key: speed_up(bench.race(contenders, 201 // per_rank), "shares")}


def recovery(bench: Bench) -> Results:
    """From a SIGKILL until the log has a step that the restarted ranks have trained."""
    kills = 1 if bench.smoke else 9
    with tempfile.TemporaryDirectory() as folder:
        command = [str(bench.programs / "lockstep-run"), "-n", "2", "--max-restarts", str(kills)]
        command += [str(bench.programs / "lockstep-vocoder"), "train", "--out", folder]
        command += ["--preset", "small", "--batch-size", "2", "--shares", "2", "--steps", "1000000"]
        command += ["--device", bench.device, "--share-gpus", "--sample-every", "0"]
        log = Path(folder) / "metrics.jsonl"
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as run:

            def steps() -> int:
                return log.read_text().count("\n") if log.exists() else 0

            def ranks() -> list[int]:
                ids = Path(f"/proc/{run.pid}/task/{run.pid}/children").read_text().split()
                return [int(i) for i in ids if "keeper" not in Path(f"/proc/{i}/comm").read_text()]

            def wait_for(condition: Callable[[], bool]) -> None:
                deadline = time.monotonic() + WAIT_LIMIT_SECONDS
                while not condition():
                    if run.poll() is not None or time.monotonic() > deadline:
                        raise WorkerError("the vocoder's run ended, or is stuck")
                    time.sleep(0.005)

            def recover(victim: int) -> float:
                goal = steps() + 12
                wait_for(lambda: steps() >= goal)
                before = ranks()
                start = time.monotonic()
                os.kill(before[victim], signal.SIGKILL)
                wait_for(lambda: not any(Path(f"/proc/{i}").exists() for i in before))
                # A resume may first write the line of a rescued step.
                goal = max(steps(), goal) + 2
                wait_for(lambda: steps() >= goal)
                return time.monotonic() - start

            try:
                return {"recovery_seconds": spread([recover(kill % 2) for kill in range(kills)])}
            finally:
                run.kill()


SAME_BITS_SUITES: dict[str, Callable[[Bench], Results]] = {
    "step_shares_time": partial(shares_time, "step_shares_time", 1),
    "step_shares_time_8": partial(shares_time, "step_shares_time_8", 4),
    "recovery_seconds": recovery,
}
