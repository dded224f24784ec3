"""Checks, with TensorBoard's own reader, that a run's events hold what its logs do."""

import json
import math
import sys
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def main(run: Path) -> None:
    events = EventAccumulator(str(run / "tensorboard"))
    events.Reload()
    expected: dict[str, list[tuple[int, float]]] = {}
    for group, log in [("train", "metrics.jsonl"), ("validation", "validation.jsonl")]:
        for line in (run / log).read_text().splitlines():
            record = json.loads(line)
            step = record.pop("step")
            for name, value in record.items():
                expected.setdefault(f"{group}/{name}", []).append((step, float(value)))

    assert {"train/loss", "validation/loss"} <= set(expected)
    assert set(events.Tags()["scalars"]) == {*expected, "train/steps_per_second"}, events.Tags()
    for tag, points in expected.items():
        for event, (step, value) in zip(events.Scalars(tag), points, strict=True):
            assert event.step == step, (tag, event, step)
            assert math.isclose(event.value, value, rel_tol=1e-6), (tag, event, value)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
