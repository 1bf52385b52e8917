"""`python -m bench.matmul` prints the operations a second of a large fp32 matrix product, on all the cores it has."""

import os
import timeit
from statistics import median

import torch

SIZE = 2048
WARM_UP = 3
TIMED = 15


def main() -> None:
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    left, right, product = torch.randn(3, SIZE, SIZE)
    seconds = timeit.repeat(lambda: torch.mm(left, right, out=product), number=1, repeat=WARM_UP + TIMED)
    print(2 * SIZE**3 / median(seconds[WARM_UP:]))


if __name__ == "__main__":
    main()
