"""Saves one small WaveGlow in each form that NVIDIA has published, and what it should sound like.

The model is plain PyTorch. Its sound is that of no noise, with and without the denoiser.
"""

import os
import sys
import types
import warnings

import torch
from safetensors.torch import save_file
from torch import nn

warnings.simplefilter("ignore")
MELS, FLOWS, GROUP, LAYERS, WIDTH = 8, 5, 8, 3, 6


def published_class(module, name):
    """One that the converter cannot import."""
    cls = type(name, (nn.Module,), {"__module__": module})
    setattr(sys.modules.setdefault(module, types.ModuleType(module)), name, cls)
    return cls


def conv(inputs, outputs, kernel=1, dilation=1):
    layer = nn.Conv1d(inputs, outputs, kernel, dilation=dilation, padding=dilation * (kernel // 2))
    layer = nn.utils.weight_norm(layer)
    layer.weight_g.data.mul_(torch.rand_like(layer.weight_g) + 0.5)
    return layer


def oldest_model(module):
    torch.manual_seed(0)
    model, network = published_class(module, "WaveGlow")(), published_class(module, "WN")
    mixer = published_class("glow", "Invertible1x1Conv")
    model.upsample = nn.ConvTranspose1d(MELS, MELS, 1024, stride=256)
    model.WN, model.convinv = nn.ModuleList(), nn.ModuleList()
    for k in range(FLOWS):
        channels = GROUP - k // 2 * 2
        wn = network()
        wn.start, wn.end = conv(channels // 2, WIDTH), nn.Conv1d(WIDTH, channels, 1)
        wn.in_layers = nn.ModuleList(conv(WIDTH, 2 * WIDTH, 3, 2**n) for n in range(LAYERS))
        wn.cond_layers = nn.ModuleList(conv(MELS * GROUP, 2 * WIDTH) for _ in range(LAYERS))
        wn.res_layers = nn.ModuleList(conv(WIDTH, WIDTH) for _ in range(LAYERS - 1))
        wn.skip_layers = nn.ModuleList(conv(WIDTH, WIDTH) for _ in range(LAYERS))
        model.WN.append(wn)
        model.convinv.append(mixer())
        model.convinv[k].conv = nn.Conv1d(channels, channels, 1, bias=False)
        nn.init.orthogonal_(model.convinv[k].conv.weight)
    return model


def speak(model, mel, alternates):
    condition = model.upsample(mel[None])[0, :, : mel.size(1) * 256]
    condition = condition.view(MELS, -1, GROUP).transpose(1, 2).reshape(MELS * GROUP, -1)
    x = condition[:0]
    for k in reversed(range(FLOWS)):
        wn, mixing = model.WN[k], model.convinv[k].conv.weight[..., 0]
        halves = list(nn.functional.pad(x, (0, 0, len(mixing) - len(x), 0)).chunk(2))
        kept = k % 2 if alternates else 0
        hidden, total = wn.start(halves[kept]), 0
        for n in range(LAYERS):
            a, b = (wn.in_layers[n](hidden) + wn.cond_layers[n](condition)).chunk(2)
            gated = a.tanh() * b.sigmoid()
            total = total + wn.skip_layers[n](gated)
            hidden = hidden + (wn.res_layers[n](gated) if n + 1 < LAYERS else 0)
        shift, log_scale = wn.end(total).chunk(2)
        halves[1 - kept] = (halves[1 - kept] - shift) / log_scale.exp()
        x = mixing.inverse() @ torch.cat(halves)
    return x.t().flatten()


def denoised(model, sound, strength):
    frames = {"n_fft": 1024, "hop_length": 256, "window": torch.hann_window(1024)}
    hum = speak(model, torch.zeros(MELS, 88), False)
    bias = torch.stft(hum, **frames, return_complex=True).abs()[:, :1]
    spectrum = torch.stft(sound, **frames, return_complex=True)
    kept = (1 - strength * bias / spectrum.abs().clamp_min(1e-20)).clamp_min(0)
    return torch.istft(spectrum * kept, **frames, length=len(sound))


def joined(weights, sources, target):
    weights = dict(weights)
    for k in range(FLOWS):
        for part in ("bias", "weight_g", "weight_v"):
            names = [f"WN.{k}.{source}.{part}" for source in sources]
            weights[f"WN.{k}.{target}.{part}"] = torch.cat(
                [weights.pop(name) for name in names if name in weights]
            )
    return weights


class Trap:
    def __reduce__(self):
        return os.mkdir, ("trap",)


torch.set_grad_enabled(False)
model = oldest_model("glow")
mel = torch.randn(MELS, 40) * 2 - 5
sound = speak(model, mel, False)
expected = {"mel": mel, "sound": sound, "denoised": denoised(model, sound, 0.3)}
save_file(expected | {"alternating": speak(model, mel, True)}, "expected.safetensors")

before_zip = {"_use_new_zipfile_serialization": False}
torch.save({"model": model, "iteration": 7, "other": Trap()}, "oldest.pt", **before_zip)
hub = model.state_dict()
for n in range(LAYERS):
    hub = joined(hub, [f"res_layers.{n}", f"skip_layers.{n}"], f"res_skip_layers.{n}")
torch.save({"state_dict": {f"module.1.{k}": v for k, v in hub.items()}, "epoch": 1}, "hub.pt")
torch.save(joined(hub, [f"cond_layers.{n}" for n in range(LAYERS)], "cond_layer"), "latest.pt")
torch.save(mel[None].clone(), "mel.pt", **before_zip)
for layer in model.modules():
    if hasattr(layer, "weight_g"):
        nn.utils.remove_weight_norm(layer)
torch.save(nn.DataParallel(model), "folded.pt")
torch.save({"model": oldest_model("glow_old")}, "glow_old.pt", **before_zip)
