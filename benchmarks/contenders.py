"""Runs contenders in turn, so that a change in the machine's speed reaches them all alike.

A contender is one worker process for each rank. A worker gets its job as JSON in its first
argument. For each line on its standard input it takes one sample and prints one JSON object of
numbers; in between it sleeps on that input, and it exits when the input closes.
"""

import json
import os
import select
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

Job = dict[str, Any]
Sample = dict[str, float]
Samples = dict[str, list[Sample]]

SAMPLE_LIMIT_SECONDS = 900


class WorkerError(Exception):
    pass


@dataclass(frozen=True)
class Contender:
    command: list[str]
    job: Job
    ranks: int = 1


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


@contextmanager
def started(contender: Contender) -> Iterator[list[subprocess.Popen[str]]]:
    shared = {
        "WORLD_SIZE": str(contender.ranks),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "MKL_NUM_THREADS": "1",
        "PYTHONWARNINGS": "ignore::FutureWarning",
    }
    ranks: list[subprocess.Popen[str]] = []
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(contender.ranks):
                job = contender.job | {"store": f"{folder}/store"}
                if job["device"] == "cuda":
                    job["device"] = f"cuda:{rank}"
                ranks.append(
                    subprocess.Popen(
                        [*contender.command, json.dumps(job)],
                        env=os.environ | shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                        stdin=subprocess.PIPE,
                        stdout=subprocess.PIPE,
                        text=True,
                    )
                )
            yield ranks
            for process in ranks:
                assert process.stdin
                process.stdin.close()
            if any(process.wait(60) != 0 for process in ranks):
                raise WorkerError(f"a worker failed as it ended: {contender.job}")
        finally:
            for process in ranks:
                process.kill()
                process.wait()


def take_sample(ranks: list[subprocess.Popen[str]]) -> Sample:
    """The slowest rank's numbers, with the largest of each amount of memory."""
    waiting = []
    for process in ranks:
        assert process.stdin and process.stdout
        os.write(process.stdin.fileno(), b"\n")
        waiting.append(process.stdout)
    replies: list[Sample] = []
    deadline = time.monotonic() + SAMPLE_LIMIT_SECONDS
    while waiting:
        ready = select.select(waiting, [], [], max(deadline - time.monotonic(), 0))[0]
        line = ready[0].readline() if ready else ""
        if not line:
            fault = "ended" if ready else "is stuck"
            raise WorkerError(f"a worker {fault}; its messages are above: {ranks[0].args!r}")
        if line.startswith("{"):  # NCCL logs to standard output
            replies.append(json.loads(line))
            waiting.remove(ready[0])
    slowest = max(replies, key=lambda reply: reply["seconds"])
    amounts = [key for key in slowest if key.endswith("_bytes")]
    return slowest | {key: max(reply[key] for reply in replies) for key in amounts}


def interleave(contenders: dict[str, Contender], rounds: int, warm_up: int) -> Samples:
    """One sample of each contender in each round. The order reverses from round to round."""
    with ExitStack() as stack:
        running = {name: stack.enter_context(started(c)) for name, c in contenders.items()}
        samples: Samples = {name: [] for name in running}
        for number in range(-warm_up, rounds):
            for name in list(running)[:: 1 if number % 2 == 0 else -1]:
                sample = take_sample(running[name])
                if number >= 0:
                    samples[name].append(sample)
        return samples


def alternate(contenders: dict[str, Contender], rounds: int, warm_up: int) -> Samples:
    """For contenders that do not fit in memory together: each runs alone, in the order A B B A."""
    samples: Samples = {name: [] for name in contenders}
    for name in [*contenders, *reversed(contenders)]:
        samples[name] += interleave({name: contenders[name]}, rounds // 2, warm_up)[name]
    return samples


def spread(values: list[float]) -> dict[str, float]:
    """The median as `value`, and the quartiles around it."""
    low = high = values[0]
    if len(values) > 1:
        low, _, high = statistics.quantiles(values, n=4, method="inclusive")
    return {"value": statistics.median(values), "low": low, "high": high}


def ratio(over: list[Sample], under: list[Sample]) -> dict[str, float]:
    """The spread of the ratios of times taken in the same round."""
    return spread([a["seconds"] / b["seconds"] for a, b in zip(over, under, strict=True)])
