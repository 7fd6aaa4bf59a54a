"""Print the time and peak memory of hodsl and its peers, forward and backward, as a Markdown table."""

import argparse
import itertools
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from tqdm import tqdm

from benchmarks import measure
from benchmarks.cases import CASES
from benchmarks.contenders import PEERS, Step, check_agreement, make_steps
from benchmarks.plain_operators import HEADS
from benchmarks.report import LEGEND, Row, markdown_table
from benchmarks.workload import Workload, make_workload
from examples.molecules import training_molecules


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", help="holds train.npz; default: generated molecules")
    parser.add_argument("--widths", type=int, nargs="+", default=[32, 64, 128, 256])
    parser.add_argument("--graphs", type=int, default=128)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES), help="the cases to run")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS, help="PyGHO is offered if it imports")
    parser.add_argument("--rounds", type=int, default=7, help="timings behind each median")
    parser.add_argument("--device", type=torch.device, default="cpu")
    args = parser.parse_args(argv)
    if min(args.graphs, args.rounds, *args.widths) < 1:
        parser.error("--graphs, --rounds and --widths must be positive")
    if "attention" in args.only and any(width % HEADS for width in args.widths):
        parser.error(f"attention needs widths that are multiples of {HEADS}")
    return args


def configurations(args: argparse.Namespace) -> list[tuple[str, int]]:
    return list(itertools.product(args.only, args.widths))


def contests(args: argparse.Namespace, progress_label: str) -> Iterator[tuple[Workload, dict[str, Step]]]:
    graphs = training_molecules(args.folder, args.graphs).collate(torch.arange(args.graphs))
    for case, width in tqdm(configurations(args), desc=progress_label, leave=False, disable=None):
        workload = make_workload(CASES[case], graphs, width, args.device)
        yield workload, make_steps(workload, ["hodsl", *args.peers])


def time_pass(args: argparse.Namespace) -> list[dict[str, float]]:
    seconds = []
    for workload, steps in contests(args, "time"):
        check_agreement(workload, steps)
        seconds.append(measure.median_seconds(steps, args.rounds, args.device))
    return seconds


def memory_pass(args: argparse.Namespace) -> list[dict[str, int]]:
    if not measure.can_measure_memory(args.device):
        return [{} for _ in configurations(args)]
    measure.release_freed_blocks()
    return [
        {name: measure.peak_bytes(step, args.device) for name, step in steps.items()}
        for _, steps in contests(args, "memory")
    ]


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    seconds = time_pass(args)
    # The memory pass changes how malloc works and needs a heap without holes, so it gets a new process.
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as process:
        peaks = process.submit(memory_pass, args).result()
    rows = [Row(case, width, *costs) for (case, width), *costs in zip(configurations(args), seconds, peaks)]

    source = args.folder.name if args.folder else "generated"
    threads = torch.get_num_threads()
    print(f"{args.graphs} {source} molecules, {args.device}, {threads} threads, torch {torch.__version__}.")
    print(LEGEND, end="\n\n")
    print(markdown_table(rows, args.peers))


if __name__ == "__main__":
    main()
