#!/usr/bin/env python3
"""Benchmark two single-threaded processes against one, and print the tables of docs/distributed.md.

    distributed.py --ours target/release/vgg-cli     (built with --features mpi; run as root)

The second table runs the processes in two network namespaces, connected by a rate-limited link, and
compares them with PyTorch's DistributedDataParallel on gloo. Each process uses one core and the
workload's full batch size.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import peers

WORKLOADS = ["vgg16-224", "slim-224"]
MPIRUN = ["mpirun", "--allow-run-as-root", "-n", "2"]
NAMESPACES = ["vgg-bench-0", "vgg-bench-1"]
ADDRESSES = ["10.77.0.1", "10.77.0.2"]
LINK_NAME = "link0"
# The step counts of `bench --seconds 0`, which the PyTorch worker also uses.
WARM_UP_STEPS, TIMED_STEPS = 3, 3


def run_command(command: list[str]) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def measure_throughput(command: list[str]) -> float:
    return float(json.loads(run_command(command).splitlines()[-1])["images_per_second"])


def build_bench_command(binary: str, workload: str, process_count: int, seconds: int) -> list[str]:
    batch_size = process_count * peers.parse_workload(workload).batch_size
    options = [
        "--batch",
        str(batch_size),
        "--threads",
        "1",
        "--device",
        "cpu",
        "--seconds",
        str(seconds),
    ]
    return peers.build_vgg_cli_command(binary, "mixed", "train", workload, options)


def get_namespace_prefix(rank: int) -> list[str]:
    return ["ip", "netns", "exec", NAMESPACES[rank], "taskset", "-c", str(rank)]


@contextmanager
def create_linked_namespaces(link_rate: str) -> Iterator[list[str]]:
    """Creates two linked network namespaces, and yields the mpirun command that starts one process in each."""
    try:
        for namespace in NAMESPACES:
            run_command(["ip", "netns", "add", namespace])
        run_command(
            f"ip -n {NAMESPACES[0]} link add {LINK_NAME} type veth peer {LINK_NAME} netns {NAMESPACES[1]}".split()
        )
        for namespace, address in zip(NAMESPACES, ADDRESSES, strict=True):
            for step in [
                f"address add {address}/24 dev {LINK_NAME}",
                f"link set {LINK_NAME} up",
                "link set lo up",
            ]:
                run_command(f"ip -n {namespace} {step}".split())
            run_command(
                f"tc -n {namespace} qdisc add dev {LINK_NAME} root tbf rate {link_rate} burst 512k latency 20ms".split()
            )
        with tempfile.TemporaryDirectory() as directory:
            # Replaces ssh as the launch agent. A distinct host name prevents MPI from using shared memory.
            agent = Path(directory, "agent")
            namespace_prefix = " ".join(get_namespace_prefix(1))
            agent.write_text(
                f'#!/bin/sh\nshift\nexec {namespace_prefix} unshare --uts sh -c "hostname second; $*"\n'
            )
            agent.chmod(0o755)
            yield [
                *get_namespace_prefix(0),
                *MPIRUN,
                "--host",
                ",".join(ADDRESSES),
                "--bind-to",
                "none",
                "--mca",
                "plm_rsh_agent",
                str(agent),
                "--mca",
                "btl",
                "tcp,self",
            ]
    finally:
        for namespace in NAMESPACES:
            subprocess.run(["ip", "netns", "delete", namespace], check=False)


def get_bytes_sent() -> int:
    (link,) = json.loads(
        run_command(["ip", "-n", NAMESPACES[0], "-s", "-j", "link", "show", LINK_NAME])
    )
    return int(link["stats64"]["tx"]["bytes"])


def measure_over_link(
    command: list[str], background_command: list[str] | None = None
) -> tuple[float, float]:
    """Returns the images per second, and the megabytes that one process sends per step."""
    before = get_bytes_sent()
    with subprocess.Popen(background_command or ["true"], stdout=subprocess.DEVNULL):
        throughput = measure_throughput(command)
    return throughput, (get_bytes_sent() - before) / 1e6 / (WARM_UP_STEPS + TIMED_STEPS)


def run_torch_worker(workload: str, rank: int, gradient_dtype: str) -> None:
    import torch
    from torch import distributed
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import (
        bf16_compress_hook,
    )

    config = peers.parse_workload(workload)
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"tcp://{ADDRESSES[0]}:29500", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(
        peers.build_model(config).to(memory_format=torch.channels_last),
        gradient_as_bucket_view=True,
        init_sync=False,
    )
    if gradient_dtype == "bf16":
        model.register_comm_hook(None, bf16_compress_hook)
    optimizer = torch.optim.Adam(model.parameters(), 1e-4, fused=True)
    x = torch.rand(config.batch_size, config.channels, config.size, config.size).contiguous(
        memory_format=torch.channels_last
    )
    y, times = torch.randint(config.class_count, (config.batch_size,)), []
    for _ in range(WARM_UP_STEPS + TIMED_STEPS):
        start = time.perf_counter()
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        times.append(time.perf_counter() - start)
    print(
        json.dumps(
            {"images_per_second": 2 * config.batch_size / statistics.median(times[WARM_UP_STEPS:])}
        )
    )
    distributed.destroy_process_group()


def print_efficiency_table(binary: str) -> None:
    print("| workload | one process | two | efficiency |\n|---|--:|--:|--:|")
    for workload in WORKLOADS:
        single_command, parallel_command = (
            build_bench_command(binary, workload, 1, 4),
            MPIRUN + build_bench_command(binary, workload, 2, 4),
        )
        rates = [
            measure_throughput(command)
            for command in (single_command, parallel_command, parallel_command, single_command)
        ]
        single_rate, parallel_rate = statistics.mean(rates[::3]), statistics.mean(rates[1:3])
        print(
            f"| {workload} | {single_rate:.1f} | {parallel_rate:.1f} | **{parallel_rate / single_rate / 2:.0%}** |",
            flush=True,
        )


def print_ddp_table(binary: str, link_rate: str) -> None:
    print(
        "| workload | vgg-cli | DDP | DDP, bf16 gradients | ratio to the better |\n|---|--:|--:|--:|--:|"
    )
    os.environ.update(peers.TUNED_ALLOCATOR, GLOO_SOCKET_IFNAME=LINK_NAME)
    with create_linked_namespaces(link_rate) as mpirun:
        for workload in WORKLOADS:
            results = [measure_over_link(mpirun + build_bench_command(binary, workload, 2, 0))]
            for gradient_dtype in ["f32", "bf16"]:
                worker = [sys.executable, __file__, "--worker", workload, gradient_dtype]
                results.append(
                    measure_over_link(
                        *([*get_namespace_prefix(rank), *worker, str(rank)] for rank in (0, 1))
                    )
                )
            cells = " | ".join(f"{throughput:.1f} ({sent:.0f} MB)" for throughput, sent in results)
            print(
                f"| {workload} | {cells} | **{results[0][0] / max(results[1:])[0]:.2f}×** |",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--ours", default="target/release/vgg-cli", help="the path of vgg-cli")
    parser.add_argument("--rate", default="1gbit", help="the link's bandwidth, in tc's syntax")
    parser.add_argument("--table", choices=["efficiency", "link"], help="print only this table")
    parser.add_argument("--worker", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        workload, gradient_dtype, rank = args.worker
        return run_torch_worker(workload, int(rank), gradient_dtype)
    binary = str(Path(args.ours).resolve())
    if args.table != "link":
        print_efficiency_table(binary)
    if args.table != "efficiency":
        print_ddp_table(binary, args.rate)


if __name__ == "__main__":
    main()
