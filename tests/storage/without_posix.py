"""Run the command in a process that lacks the features that Windows or a network share lacks."""

import errno
import os
import runpy
import signal
import sys

import filelock  # noqa: F401 - it has another lock for Windows, which Linux can't run

assert not any(name.startswith("groupfit") for name in sys.modules)
sys.modules.update(dict.fromkeys(["fcntl", "resource", "pwd", "grp", "termios"]))
for name in ("getuid", "pread", "pwrite", "O_DIRECTORY"):
    delattr(os, name)
del signal.SIGPIPE
fsync, open_descriptor = os.fsync, os.open
read_only_descriptors = set()


def raise_unsupported(*_, **__):
    raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP))


def open_and_track(path, flags, *rest, **options):
    descriptor = open_descriptor(path, flags, *rest, **options)
    (read_only_descriptors.discard if flags & (os.O_WRONLY | os.O_RDWR) else read_only_descriptors.add)(descriptor)
    return descriptor


os.symlink = os.link = raise_unsupported
os.open, os.fsync = (
    open_and_track,
    lambda descriptor: (raise_unsupported if descriptor in read_only_descriptors else fsync)(descriptor),
)

from groupfit.storage import runs  # noqa: E402

runs.DESCRIPTOR_DIRECTORY = "absent"
runpy.run_module("groupfit", run_name="__main__")
