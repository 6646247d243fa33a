"""Writes array_updates.json to this directory: an array after each step of torch.optim.

PyTorch computes in f64 from f32 inputs.
"""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

STEP_COUNT = 5
ELEMENT_COUNT = 4


def trace_values(
    make_optimizer: Callable[..., Optimizer], initial: Tensor, gradients: Tensor
) -> list[list[float]]:
    values = initial.clone()
    optimizer = make_optimizer([values], lr=0.1)
    rows = []
    for gradient in gradients:
        values.grad = gradient.clone()
        optimizer.step()
        rows.append(values.tolist())
    return rows


def main() -> None:
    torch.manual_seed(0)
    initial = torch.randn(ELEMENT_COUNT).double()
    gradients = torch.randn(STEP_COUNT, ELEMENT_COUNT).double()
    # The last element's gradient is near Adam's epsilon.
    gradients[:, -1] *= 2**-27
    optimizers = {
        "sgd": SGD,
        "sgd_decay": partial(SGD, weight_decay=0.05),
        "momentum": partial(SGD, momentum=0.9, weight_decay=0.05),
        "nesterov": partial(SGD, momentum=0.9, weight_decay=0.05, nesterov=True),
        "adam": Adam,
        "adam_decay": partial(Adam, weight_decay=0.05),
        "adamw": AdamW,
    }
    fixture = {"initial": initial.tolist(), "gradients": gradients.tolist()}
    for name, make_optimizer in optimizers.items():
        fixture[name] = trace_values(make_optimizer, initial, gradients)
    lines = [f'"{name}": {json.dumps(rows)}' for name, rows in fixture.items()]
    Path(__file__).with_name("array_updates.json").write_text(
        "{\n" + ",\n".join(lines) + "\n}\n"
    )


if __name__ == "__main__":
    main()
