"""Runs meshtune and its peers in alternating rounds, and prints medians and ratios.

  train    5 steps of SmolLM2-135M-Instruct on GSM8K, 8 rows a step, fp32; the first step is not timed
  lora     the same with LoRA rank 16 on all projections
  prepare  tokenizing the file, repeated
  save     the time for which one checkpoint holds training up

Peak memory is that of the largest process. Exits 1 if the contestants' losses or token counts differ.
"""

import argparse
import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from . import job, summary
from .contestants import BENCHMARKS, Contestant
from .job import Result

# LoRA's random initial values differ between programs, so only the loss before any update is comparable.
EXPECTED_LOSSES = {"train": job.LOSSES, "lora": job.LOSSES[:1]}


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    names = "\n".join(f"  {benchmark:<9}{' '.join(contestants)}" for benchmark, contestants in BENCHMARKS.items())
    parser = argparse.ArgumentParser(
        prog="scripts/benchmark",
        description=__doc__,
        epilog=f"contestants (-2: on two ranks; -rows: one row a pass, not the whole step):\n{names}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("benchmark", choices=BENCHMARKS)
    parser.add_argument("data", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="the contestants to run (default: all)")
    parser.add_argument("--rounds", type=positive, default=3, help="default: 3")
    parser.add_argument("--cores", type=positive, default=2, help="default: 2")
    parser.add_argument("--repeat", type=positive, default=20, help="prepare: copies of the file (default: 20)")
    parser.add_argument(
        "--growth",
        type=positive,
        default=10,
        help="prepare: meshtune runs once more on this many times the data, for its memory (default: 10; 1: no run)",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.only or []) - set(BENCHMARKS[arguments.benchmark]):
        parser.error(
            f"no contestant {', '.join(sorted(unknown))}; there are {', '.join(BENCHMARKS[arguments.benchmark])}"
        )
    if not arguments.data.is_file():
        parser.error(f"{arguments.data} is not a file")
    if arguments.cores > len(os.sched_getaffinity(0)):
        parser.error(f"only {len(os.sched_getaffinity(0))} cores are available: lower --cores")
    return arguments


def run(contestant: Contestant, data: Path, copies: int) -> Result:
    with TemporaryDirectory(prefix="meshtune-benchmark-") as name:
        repeated, text = Path(name, "data.jsonl"), data.read_bytes().rstrip() + b"\n"
        with repeated.open("wb") as file:
            file.writelines([text] * copies)
        return contestant(repeated, Path(name))


def main() -> None:
    arguments = parse_arguments()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: arguments.cores])
    contestants = BENCHMARKS[arguments.benchmark]
    copies = arguments.repeat if arguments.benchmark == "prepare" else 1

    runs: summary.Runs = {name: [] for name in arguments.only or contestants}
    for number in range(1, arguments.rounds + 1):
        for name, results in runs.items():
            results.append(result := run(contestants[name], arguments.data, copies))
            losses = "".join(f" {loss:.4f}" for loss in result.losses)
            print(f"round {number}, {name}: {result.seconds:.3f} s{losses and ', losses' + losses}", flush=True)
    print("", *summary.table(runs), "", *summary.ratios(runs), sep="\n", flush=True)

    if arguments.benchmark == "prepare" and "meshtune" in runs and arguments.growth > 1:
        large = run(contestants["meshtune"], arguments.data, copies * arguments.growth).peak_memory_bytes
        growth = large / summary.memory(runs["meshtune"]) - 1
        print(f"meshtune on {copies * arguments.growth} copies: {large / summary.GIB:.2f} GiB at peak, {growth:+.1%}")

    if problems := summary.disagreements(runs, EXPECTED_LOSSES.get(arguments.benchmark, [])):
        sys.exit("\n".join(["The runs are not comparable:", *problems]))
    if arguments.benchmark in EXPECTED_LOSSES:
        print("All losses are as expected.")


if __name__ == "__main__":
    main()
