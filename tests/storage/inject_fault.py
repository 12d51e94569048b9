"""Run the command with a fault at one step: python inject_fault.py kill|fail|pause STEP ARGUMENTS...

A step is a call that changes or syncs a file. `pause` prints a line there and waits for one.
"""

import errno
import itertools
import os
import signal
import sys
from pathlib import Path

import pyarrow.parquet as pq

from groupfit.cli import main

fault_type, fault_step = sys.argv.pop(1), int(sys.argv.pop(1))
step_counter = itertools.count(1)


def instrument_function(owner, name):
    original = getattr(owner, name)

    def call_with_fault(*arguments, **options):
        if next(step_counter) == fault_step:
            print("fault", flush=True)
            if fault_type == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if fault_type == "fail":
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            sys.stdin.readline()
        return original(*arguments, **options)

    setattr(owner, name, call_with_fault)


for name in ("fsync", "replace", "symlink", "link"):
    instrument_function(os, name)
instrument_function(Path, "write_bytes")
instrument_function(Path, "rmdir")
instrument_function(pq.ParquetWriter, "write_table")
main()
