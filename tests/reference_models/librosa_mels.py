"""Writes librosa_mels.safetensors: a made-up sound, and librosa's mels of it.

A mel's name is "model rate fft window hop fmin fmax".
"""

from pathlib import Path

import librosa
import numpy as np
from safetensors.numpy import save_file

time = np.arange(3000)
noise = np.random.default_rng(0).normal(size=len(time))
sound = (0.3 * np.sin(0.06 * time + 1e-5 * time**2) + 0.02 * noise).astype(np.float32)
tensors = {"sound": sound}
for settings in [
    (22050, 1024, 1024, 256, 0, 8000),
    (16000, 1024, 800, 200, 55, 7600),
    (24000, 2048, 1200, 300, 80, 12000),
    (44100, 2048, 2047, 512, 40, 16000),
]:
    names = ["sr", "n_fft", "win_length", "hop_length", "fmin", "fmax"]
    options = dict(zip(names, settings, strict=True), n_mels=80, pad_mode="reflect")
    suffix = " ".join(map(str, settings))
    magnitude = librosa.feature.melspectrogram(y=sound, power=1, **options)
    tensors[f"waveglow {suffix}"] = np.log(np.maximum(magnitude, 1e-5))
    power = librosa.feature.melspectrogram(y=sound / np.abs(sound).max() * 0.999, **options)
    decibels = 20 * np.log10(np.maximum(power, 1e-4))
    tensors[f"flowavenet {suffix}"] = np.clip((decibels + 80) / 100, 0, 1)
save_file(
    {name: np.ascontiguousarray(values, np.float32) for name, values in tensors.items()},
    Path(__file__).with_suffix(".safetensors"),
)
