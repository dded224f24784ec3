"""FloWaveNet's likelihood in straightforward PyTorch, with the authors' parameter names."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Config:
    blocks: int
    flows: int
    layers: int
    split_every: int
    width: int
    mels: int = 80


def conv(inputs: int, outputs: int, kernel: int = 1, dilation: int = 1) -> nn.Module:
    plain = nn.Conv1d(inputs, outputs, kernel, dilation=dilation, padding=kernel // 2 * dilation)
    return nn.utils.weight_norm(plain)


class Nested(nn.Module):
    """Gives a convolution the name `conv`."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.conv = inner

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(x)


class ZeroConv(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv = nn.Conv1d(inputs, outputs, 1)
        nn.init.zeros_(self.conv.weight)
        nn.init.zeros_(self.conv.bias)
        self.scale = nn.Parameter(torch.zeros(1, outputs, 1))

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(x).float() * (3 * self.scale).exp()


class GatedLayer(nn.Module):
    def __init__(self, width: int, condition: int, dilation: int) -> None:
        super().__init__()
        self.filter_conv = Nested(conv(width, width, 3, dilation))
        self.gate_conv = Nested(conv(width, width, 3, dilation))
        self.res_conv = conv(width, width)
        self.skip_conv = conv(width, width)
        self.filter_conv_c = conv(condition, width)
        self.gate_conv_c = conv(condition, width)

    def forward(self, h: Tensor, c: Tensor, last: bool) -> tuple[Tensor, Tensor]:
        gate = (self.gate_conv(h) + self.gate_conv_c(c)).sigmoid()
        u = (self.filter_conv(h) + self.filter_conv_c(c)).tanh() * gate
        return h if last else (h + self.res_conv(u)) * math.sqrt(0.5), self.skip_conv(u)


class WaveNet(nn.Module):
    def __init__(self, channels: int, condition: int, width: int, layers: int) -> None:
        super().__init__()
        self.front_conv = nn.Sequential(Nested(conv(channels, width, 3)), nn.ReLU())
        self.res_blocks = nn.ModuleList(GatedLayer(width, condition, 2**n) for n in range(layers))
        self.final_conv = nn.Sequential(
            nn.ReLU(), Nested(conv(width, width)), nn.ReLU(), ZeroConv(width, 2 * channels)
        )

    def forward(self, x: Tensor, c: Tensor) -> tuple[Tensor, ...]:
        h = self.front_conv(x)
        total = None
        for layer in self.res_blocks:
            h, skip = layer(h, c, last=layer is self.res_blocks[-1])
            total = skip if total is None else total + skip
        return self.final_conv(total).chunk(2, dim=1)


class ActNorm(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.loc = nn.Parameter(torch.zeros(1, channels, 1))
        self.scale = nn.Parameter(torch.ones(1, channels, 1))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.scale * (x + self.loc), self.scale.abs().log().sum() * x.size(0) * x.size(2)


class Flow(nn.Module):
    def __init__(self, channels: int, condition: int, config: Config) -> None:
        super().__init__()
        self.actnorm = ActNorm(channels)
        net = WaveNet(channels // 2, condition // 2, config.width, config.layers)
        self.coupling = nn.ModuleDict({"net": net})

    def forward(self, x: Tensor, c: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, logdet = self.actnorm(x)
        a, b = x.chunk(2, dim=1)
        c_a, c_b = c.chunk(2, dim=1)
        log_s, t = self.coupling["net"](a, c_a)
        b = (b - t) * (-log_s).exp()
        return torch.cat([b, a], dim=1), torch.cat([c_b, c_a], dim=1), logdet - log_s.sum()


def squeeze(x: Tensor) -> Tensor:
    return x.unflatten(2, (-1, 2)).transpose(2, 3).flatten(1, 2)


def log_density(z: Tensor) -> Tensor:
    return -0.5 * (z.square().sum() + z.numel() * math.log(2 * math.pi))


class Block(nn.Module):
    def __init__(self, channels: int, condition: int, config: Config, splits: bool) -> None:
        super().__init__()
        self.flows = nn.ModuleList(Flow(channels, condition, config) for _ in range(config.flows))
        self.prior = WaveNet(channels // 2, condition, config.width, 2) if splits else None

    def forward(self, x: Tensor, c: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, c = squeeze(x), squeeze(c)
        likelihood = x.new_zeros(())
        for flow in self.flows:
            x, c, logdet = flow(x, c)
            likelihood = likelihood + logdet
        if self.prior is not None:
            x, z = x.chunk(2, dim=1)
            mean, log_deviation = self.prior(x, c)
            scored = log_density((z - mean) * (-log_deviation).exp()) - log_deviation.sum()
            likelihood = likelihood + scored
        return x, c, likelihood


class FloWaveNet(nn.Module):
    """ActNorm starts as the identity: its initialisation is no part of a timed step."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.blocks = nn.ModuleList()
        channels, condition = 1, config.mels
        for number in range(1, config.blocks + 1):
            channels, condition = 2 * channels, 2 * condition
            splits = number % config.split_every == 0 and number < config.blocks
            self.blocks.append(Block(channels, condition, config, splits))
            channels //= 2 if splits else 1
        self.upsample_conv = nn.Sequential()
        for _ in range(2):
            upsample = nn.ConvTranspose2d(1, 1, (3, 32), stride=(1, 16), padding=(1, 8))
            self.upsample_conv.append(nn.utils.weight_norm(upsample))
            self.upsample_conv.append(nn.LeakyReLU(0.4))

    def forward(self, audio: Tensor, mel: Tensor) -> Tensor:
        """The loss of [batch, 1, samples] audio, given its [batch, mels, frames] spectrogram."""
        x, c = audio, self.upsample_conv(mel.unsqueeze(1)).squeeze(1)
        likelihood = audio.new_zeros(())
        for block in self.blocks:
            x, c, term = block(x, c)
            likelihood = likelihood + term
        return -(likelihood + log_density(x)) / audio.numel()
