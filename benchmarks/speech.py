"""Measures how well a trained vocoder speaks.

It resynthesises a run's held-out clips, and counts the words that a speech recogniser hears
differently from the recordings. Whispered speech passes that test, so it also measures how much of
the voice's pitch is kept. Options that it does not know go to `lockstep-vocoder synthesize`.

It needs `pip install torch transformers librosa jiwer`, and downloads the recogniser once.
"""

import argparse
import os
import re
import statistics
import subprocess
import tempfile
from pathlib import Path

import jiwer
import librosa
import numpy as np
import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor, logging

RATE = 16000
LONGEST_SECONDS = 30


class Recogniser:
    def __init__(self, name: str) -> None:
        self.processor = WhisperProcessor.from_pretrained(name)
        self.model = WhisperForConditionalGeneration.from_pretrained(name)

    def __call__(self, clip: Path) -> str:
        """The English words in a clip, in Whisper's standard spelling."""
        sound, _ = librosa.load(clip, sr=RATE)
        if len(sound) > LONGEST_SECONDS * RATE:
            raise SystemExit(f"{clip} is over the {LONGEST_SECONDS} s that Whisper hears; split it")
        features = self.processor(sound, sampling_rate=RATE, return_tensors="pt").input_features
        with torch.inference_mode():
            tokens = self.model.generate(features, language="en", max_new_tokens=128)
        text = self.processor.decode(tokens[0], skip_special_tokens=True)
        return str(self.processor.tokenizer.normalize(text))


def semitones(clip: Path) -> np.ndarray:
    """The pitch every 16 ms, and NaN where there is no voice."""
    sound, _ = librosa.load(clip, sr=RATE)
    hertz, _, _ = librosa.pyin(sound, fmin=70, fmax=500, sr=RATE, frame_length=1024, resolution=0.5)
    return np.asarray(12 * np.log2(hertz))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--bin", type=Path, required=True, help="the folder of lockstep-vocoder")
    parser.add_argument("--run", type=Path, required=True, help="the --out folder of a run")
    parser.add_argument("--seeds", type=int, default=3, help="how many draws of the noise")
    parser.add_argument("--recogniser", default="openai/whisper-tiny")
    options, passed_on = parser.parse_known_args()

    names = (options.run / "held-out.txt").read_bytes().splitlines()
    clips = [Path(os.fsdecode(name)) for name in names]
    if not clips or not all(clip.is_file() for clip in clips):
        parser.error(f"{options.run} needs held-out recordings that are still in place")
    logging.set_verbosity_error()
    hear = Recogniser(options.recogniser)
    spoken = [hear(clip) for clip in clips]
    pitch = np.concatenate([semitones(clip) for clip in clips])

    rates, distances, pitches = [], [], []
    with tempfile.TemporaryDirectory() as scratch:
        inputs, outputs = Path(scratch, "in"), Path(scratch, "out")
        inputs.mkdir()
        for n, clip in enumerate(clips):
            (inputs / f"{n}{clip.suffix}").symlink_to(clip)
        for seed in range(options.seeds):
            command = [options.bin / "lockstep-vocoder", "synthesize", "--checkpoint", options.run]
            command += ["--input", inputs, "--out", outputs, "--seed", str(seed), *passed_on]
            log = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
            distances += [float(d) for d in re.findall(rb"^mel distance (\S+)", log, re.MULTILINE)]
            results = [outputs / f"{n}.wav" for n in range(len(clips))]
            errors = np.concatenate([semitones(result) for result in results]) - pitch
            pitches.append(np.sum(np.abs(errors) <= 1.01) / np.sum(np.isfinite(pitch)))
            heard = [hear(result) for result in results]
            for said, got in zip(spoken, heard, strict=True):
                if said != got:
                    print(f"  said:  {said}\n  heard: {got}")
            rates.append(jiwer.wer(spoken, heard))
            print(f"seed {seed}: {rates[-1]:.1%} of words wrong")
    words = sum(len(text.split()) for text in spoken)
    print(
        f"word error rate {statistics.mean(rates):.1%} over {len(clips)} clips of {words} words, "
        f"pitch kept {statistics.mean(pitches):.0%}, "
        f"mel distance {statistics.mean(distances):.1f} dB"
    )


if __name__ == "__main__":
    main()
