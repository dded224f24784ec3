"""Lays out run.py's summary as Markdown tables."""

from typing import Any

PHASES = ("forward", "backward", "tail")
# By the end of a key.
UNITS = {"_seconds": (1e3, " ms"), "_peak_bytes": (2**-20, " MiB"), "_clip_bytes": (2**-20, " MiB")}


def with_spread(figure: dict[str, Any], scale: float = 1) -> str:
    value, low, high = (figure[key] * scale for key in ("value", "low", "high"))
    digits = 0 if value >= 100 else 1 if value >= 10 else 2
    if low == high:
        return f"{value:.{digits}f}"
    return f"{value:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) if rows else ""


def result_row(key: str, result: dict[str, Any]) -> list[str]:
    if "skipped" in result:
        return [f"`{key}`", f"Not measured: {result['skipped']}", "", "", ""]
    scale, unit = next((UNITS[end] for end in UNITS if key.endswith(end)), (1, ""))
    target = ""
    if "target" in result:
        target = f"{result['target'] * scale:g}{unit}, {'met' if result['met'] else 'missed'}"
    value = with_spread(result, scale) + unit
    times = [with_spread(side["seconds"], 1e3) for side in result.get("sides", {}).values()]
    return [f"`{key}`", value, target, *(times or ["", ""])]


def phase_rows(key: str, result: dict[str, Any]) -> list[list[str]]:
    return [
        [f"`{key}`", name]
        + [f"{side[phase]['value'] * 1e3:.1f}" for phase in PHASES]
        + [f"{side['peak_bytes']['high'] / 2**20:.0f}"]
        for name, side in result.get("sides", {}).items()
        if "forward" in side
    ]


def as_markdown(summary: dict[str, dict[str, Any]]) -> str:
    run = summary["run"]
    results = {key: result for key, result in summary.items() if key != "run"}
    hardware = run["gpus"][0] if run["device"] == "cuda" else f"{run['cpu']}, {run['cores']} cores"
    rates = results.get("tail_bandwidth_fraction", {}).get("bytes_per_second", {})
    counts = results.get("tensors_tenfold_time", {}).get("seconds", {}).items()
    busy = max(suite["cores_busy_with_other_work"] for suite in run["suites"].values())
    parts = [
        f"{hardware}; torch {run['torch']}; steps on {run['ranks']} rank(s), one thread each."
        f" Other work took up to {busy:.2f} cores."
        f" Medians, with quartiles.{' Toy sizes: these mean nothing.' if run['smoke'] else ''}\n",
        table(
            ["Key", "Value", "Target", "Lockstep, ms", "Peer, ms"],
            [result_row(key, result) for key, result in results.items()],
        ),
        table(
            ["Key", "Side", "Forward, ms", "Backward and reduction, ms", "Tail, ms", "Peak, MiB"],
            [row for key, result in results.items() for row in phase_rows(key, result)],
        ),
        table(["Tensors", "Backward and step, ms"], [[n, with_spread(t, 1e3)] for n, t in counts]),
        table(["Stream", "GB/s"], [[name, with_spread(r, 1e-9)] for name, r in rates.items()]),
    ]
    return "\n".join(part for part in parts if part)
