"""Measures how a trained vocoder sounds, beside two baselines.

It resynthesises a run's held-out clips from their mels with the run's model, with that model as it
was before training, and with Griffin-Lim, which needs no model. Each result is scored against the
recording. Options that it does not know go to `lockstep-vocoder synthesize`.

It needs `pip install librosa pesq pystoi`.
"""

import argparse
import ast
import json
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import librosa
import numpy as np
from pesq import pesq
from pystoi import stoi

# Wide-band PESQ is defined at this rate.
RATE = 16000
GRIFFIN_LIM_ROUNDS = 60


def held_out_clips(run: Path) -> list[Path]:
    lines = [os.fsdecode(line) for line in (run / "held-out.txt").read_bytes().splitlines()]
    return [Path(ast.literal_eval(line) if line.startswith('"') else line) for line in lines]


def load(clip: Path) -> np.ndarray:
    return np.asarray(librosa.load(clip, sr=RATE)[0])


def semitones(sound: np.ndarray) -> np.ndarray:
    """The pitch every 16 ms, and NaN where there is no voice."""
    hertz, _, _ = librosa.pyin(sound, fmin=70, fmax=500, sr=RATE, frame_length=1024, resolution=0.5)
    return np.asarray(12 * np.log2(hertz))


def griffin_lim(mel: np.ndarray, settings: dict[str, Any], seed: int) -> np.ndarray:
    """Undoes the model's formula, and then looks for phases that fit the magnitudes."""
    is_waveglow = settings["model"] == "waveglow"
    magnitudes = librosa.feature.inverse.mel_to_stft(
        np.exp(mel) if is_waveglow else 10 ** ((100 * mel - 80) / 20),
        sr=settings["sample-rate"],
        n_fft=settings["fft-size"],
        power=1 if is_waveglow else 2,
        fmin=settings["fmin"],
        fmax=settings["fmax"],
    )
    sound = librosa.griffinlim(
        magnitudes,
        n_iter=GRIFFIN_LIM_ROUNDS,
        hop_length=settings["hop"],
        win_length=settings["window"],
        random_state=seed,
    )
    return np.asarray(librosa.resample(sound, orig_sr=settings["sample-rate"], target_sr=RATE))


class Judge:
    def __init__(self, recordings: list[np.ndarray]) -> None:
        self.recordings = recordings
        self.pitch = np.concatenate([semitones(recording) for recording in recordings])

    def __call__(self, sounds: list[np.ndarray]) -> list[float]:
        """The clips' mean PESQ and STOI, and the share of voiced frames that keep their pitch."""
        pairs = [
            (recording, librosa.util.fix_length(sound, size=len(recording)))
            for recording, sound in zip(self.recordings, sounds, strict=True)
        ]
        errors = np.concatenate([semitones(sound) for _, sound in pairs]) - self.pitch
        return [
            float(np.mean([pesq(RATE, *pair, "wb") for pair in pairs])),
            float(np.mean([stoi(*pair, RATE) for pair in pairs])),
            float(np.sum(np.abs(errors) <= 1.01) / np.sum(np.isfinite(self.pitch))),
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--bin", type=Path, required=True, help="the folder of lockstep-vocoder")
    parser.add_argument("--run", type=Path, required=True, help="the --out folder of a run")
    parser.add_argument("--seeds", type=int, default=3, help="how many draws of the noise")
    options, passed_on = parser.parse_known_args()

    def vocoder(*words: str | Path) -> None:
        command = [options.bin / "lockstep-vocoder", *words]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

    clips = held_out_clips(options.run)
    if not clips or not all(clip.is_file() for clip in clips):
        parser.error(f"{options.run} needs held-out recordings that are still in place")
    judge = Judge([load(clip) for clip in clips])

    with tempfile.TemporaryDirectory() as folder:
        inputs, mels, outputs, start = (Path(folder, name) for name in "abcd")
        inputs.mkdir()
        for n, clip in enumerate(clips):
            (inputs / f"{n}{clip.suffix}").symlink_to(clip)
        vocoder("mel", "--checkpoint", options.run, "--input", inputs, "--out", mels)
        vocoder("train", "--config", options.run / "settings.json", "--steps", "0", "--out", start)
        settings = json.loads((start / "settings.json").read_text())

        def synthesize(run: Path, seed: int, more: list[str]) -> list[np.ndarray]:
            files: list[str | Path] = ["--checkpoint", run, "--input", inputs, "--out", outputs]
            vocoder("synthesize", *files, "--seed", str(seed), *more)
            return [load(outputs / f"{n}.wav") for n in range(len(clips))]

        # A run of no steps has neither a best checkpoint nor an average that differs.
        shared = [word for word in passed_on if word not in ("--best", "--average")]
        makers = {
            "Griffin-Lim": lambda seed: [
                griffin_lim(np.load(mels / f"{n}.npy"), settings, seed) for n in range(len(clips))
            ],
            "Before training": lambda seed: synthesize(start, seed, shared),
            "After training": lambda seed: synthesize(options.run, seed, passed_on),
        }
        print(f"Means over {len(clips)} clips and {options.seeds} seeds:\n")
        print("| | PESQ | STOI | Pitch kept |\n|---|---|---|---|")
        for name, make in makers.items():
            scores = np.mean([judge(make(seed)) for seed in range(options.seeds)], axis=0)
            print(f"| {name} | {scores[0]:.2f} | {scores[1]:.2f} | {scores[2]:.0%} |", flush=True)


if __name__ == "__main__":
    main()
