"""Keeps some multiprocessors busy from another stream, as a collective's kernel does."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

# A block of 1,024 threads leaves too little of its multiprocessor for a block of attention.
SOURCE = """
extern "C" __global__ void wait_for(volatile int *flag) {
  long long start = clock64();
  while (*flag == 0 && clock64() - start < 20000000000LL)
    __nanosleep(2000);
}
"""


@contextmanager
def busy_multiprocessors(count: int) -> Iterator[None]:
    """Inside it, nothing may wait for the whole device. It gives up after about ten seconds."""
    kernel = torch.cuda._compile_kernel(SOURCE, "wait_for")
    flag = torch.ones(1, dtype=torch.int32, device="cuda").fill_(0)
    torch.cuda.synchronize()
    kernel(grid=(count, 1, 1), block=(1024, 1, 1), args=[flag], stream=torch.cuda.Stream())  # type: ignore[no-untyped-call]
    try:
        yield
    finally:
        flag.fill_(1)
        torch.cuda.synchronize()
