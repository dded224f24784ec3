"""Has lora.cpp fine-tune a GPT-2 with low-rank adapters on two ranks, and loads the result.

It also trains the same adapters in PyTorch, and fails unless the losses agree. It needs the
packages transformers, peft and tensorboard.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

BATCH, LENGTH, STEPS = 4, 64, 30


class Loss(torch.nn.Module):
    """A trace takes and gives only tensors."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        scores = self.model(input_ids=tokens[:, :-1], use_cache=False).logits
        return torch.nn.functional.cross_entropy(scores.flatten(0, 1), tokens[:, 1:].flatten())


def load_base(name: str) -> GPT2LMHeadModel:
    torch.manual_seed(0)
    if name == "tiny":
        shape = GPT2Config(
            vocab_size=256, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
        )
        return GPT2LMHeadModel(shape)
    return GPT2LMHeadModel.from_pretrained(name)


def read_batches(name: str, text: Path) -> tuple[torch.Tensor, ...]:
    if name == "tiny":
        tokens = list(text.read_bytes())
    else:
        tokens = AutoTokenizer.from_pretrained(name).encode(text.read_text(encoding="utf-8"))
    return torch.tensor(tokens).unfold(0, LENGTH, LENGTH).split(BATCH)


def train_in_pytorch(loss_of: Loss, batches: tuple[torch.Tensor, ...]) -> list[float]:
    optimizer = torch.optim.AdamW(loss_of.parameters(), 1e-3)
    losses = []
    for step in range(STEPS):
        loss = loss_of(batches[step % len(batches)])
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(loss_of.parameters(), 1)
        optimizer.step()
        losses.append(loss.item())
    return losses


def main(arguments: argparse.Namespace, folder: Path) -> int:
    batches = read_batches(arguments.model, arguments.text)
    adapters = LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True)
    # A trace keeps the mode that it was made in. Without dropout the two runs can be compared.
    loss_of = Loss(get_peft_model(load_base(arguments.model), adapters)).eval()
    torch.jit.trace(loss_of, batches[0], check_trace=False).save(str(folder / "traced.pt"))
    save_file({"tokens": torch.cat(batches)}, folder / "text.safetensors")
    adapters.save_pretrained(str(folder / "adapter"))
    command = [arguments.launcher, "-n", "2", "--", arguments.program, folder, str(STEPS)]
    subprocess.run(command, check=True)

    before = loss_of(batches[0]).item()
    expected = train_in_pytorch(loss_of, batches)
    events = EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("train/loss")
    gap = max(abs(event.value - loss) for event, loss in zip(events, expected, strict=True))
    tuned = Loss(PeftModel.from_pretrained(load_base(arguments.model), folder / "adapter")).eval()
    after, theirs = tuned(batches[0]).item(), loss_of(batches[0]).item()
    print(f"the steps' losses are within {gap:.1e} of PyTorch's")
    print(
        f"the first batch's went from {before:.5f} to {after:.5f}, and in PyTorch to {theirs:.5f}"
    )
    return 0 if max(gap, abs(after - theirs)) < 1e-4 and after < before - 1e-2 else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="what lora.cpp was built into")
    parser.add_argument("text", type=Path, help="a UTF-8 file to learn from")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name, a folder or tiny")
    parser.add_argument("--launcher", default="lockstep-run")
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(parser.parse_args(), Path(scratch)))
