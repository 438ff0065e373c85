"""Measuring CPU time and memory."""

import os
import re
import time
from pathlib import Path

THREAD_VARIABLES = (
    "OPENBLAS_NUM_THREADS",
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMBA_NUM_THREADS",
)
# pip writes the peers' bytecode, and a checkout needs leave to write its own.
UNSET_VARIABLES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "PYTHONDONTWRITEBYTECODE")


def single_thread_environment():
    """Return an environment with one thread, in which BLAS picks its own kernels."""
    kept = {name: value for name, value in os.environ.items() if name not in UNSET_VARIABLES}
    return kept | dict.fromkeys(THREAD_VARIABLES, "1")


def best_seconds(call, budget, at_least=3, clock=time.process_time):
    """Return the least time of as many calls as fit in the budget."""
    times = []
    while len(times) < at_least or sum(times) < budget:
        start = clock()
        call()
        times.append(clock() - start)
    return min(times)


def peak_mebibytes():
    """Return this process's peak memory, on Linux. getrusage would count the parent's too."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
