#!/usr/bin/env python3
"""Time individual PyTorch layers against vgg-layers, and print the table of docs/performance.md.

cargo bench -p vgg-layers --bench layers | layers.py
"""

import json
import statistics
import sys
import time

import torch
from torch import nn

LAYERS = {
    "conv": nn.Conv2d(64, 64, 3, padding=1),
    "batch_norm": nn.BatchNorm2d(64),
    "relu": nn.ReLU(),
    "max_pool": nn.MaxPool2d(2),
    "adaptive_avg_pool": nn.AdaptiveAvgPool2d(7),
    "linear": nn.Linear(4096, 1000),
    "dropout": nn.Dropout(0.5),
}


def measure_milliseconds(layer: nn.Module, dims: list[int]) -> float:
    """Returns the median time of a forward and backward pass in f32, in the NCHW layout of vgg-layers."""
    x = (torch.rand(dims) - 0.5).requires_grad_()
    times: list[float] = []
    while len(times) < 3 or sum(times) < 0.5:
        x.grad = None
        start = time.perf_counter()
        output = layer(x)
        output.backward(output.detach())
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def main() -> None:
    lines = sys.stdin.readlines()
    print("| layer | input | ours, ms | PyTorch, ms | ratio |\n|---|---|--:|--:|--:|")
    for line in lines:
        name, *shape, elapsed, _ = line.split()
        dims, vgg_ms = json.loads("".join(shape)), float(elapsed)
        torch_ms = measure_milliseconds(LAYERS[name], dims)
        print(
            f"| {name} | {'×'.join(map(str, dims))} | {vgg_ms:.2f} | {torch_ms:.2f} | {torch_ms / vgg_ms:.2f}× |"
        )


if __name__ == "__main__":
    main()
