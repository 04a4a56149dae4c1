"""Iterate in a forked process, where nothing that the iteration does can reach this one."""

import os
import signal
import stat
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import torch

from ..capture.batches import from_bytes, to_bytes
from ..capture.isolation import seed_randomness

PATIENCE = 60  # seconds for one item: a fork has no threads, so one that waits for them would wait for ever
_OPEN_FILES = "/proc/self/fd"


class WorkerFailed(RuntimeError):
    """The iteration did not work in a process of its own."""


def can_fork() -> bool:
    """Whether a process can be forked and given files of its own, as on Linux."""
    return hasattr(os, "fork") and os.path.isdir(_OPEN_FILES)


@contextmanager
def in_worker(make: Callable[[], Iterator[Any]], seed: int) -> Iterator[Iterator[Any]]:
    """Give the items of ``make()``, which runs in a fork of this process, with its generators seeded."""
    receiver, sender = Pipe(duplex=False)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of forking beside threads
        pid = os.fork()
    if pid == 0:
        _serve(make, sender, seed)
    try:
        sender.close()
        with suppress(OSError):
            os.setpgid(pid, pid)  # so that the workers that it starts end with it
        yield _received(receiver)
    finally:
        receiver.close()
        with suppress(OSError):
            os.killpg(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def _received(receiver: Connection) -> Iterator[Any]:
    while True:
        if not receiver.poll(PATIENCE):
            raise WorkerFailed(f"No batch came in {PATIENCE} seconds.")
        try:
            kind, value = from_bytes(receiver.recv_bytes())
        except EOFError:
            raise WorkerFailed("The process that read the batches ended early.") from None
        if kind == "error":
            raise WorkerFailed(value)
        if kind == "end":
            return
        yield value


def _serve(make: Callable[[], Iterator[Any]], sender: Connection, seed: int) -> NoReturn:
    try:
        os.setpgid(0, 0)
        _detach_files(keep=sender.fileno())
        torch.set_num_threads(1)  # the parent's thread pool is not there
        seed_randomness(torch.device("cpu"), seed)
        for item in make():
            sender.send_bytes(to_bytes(("item", item)))
        sender.send_bytes(to_bytes(("end", None)))
    except BaseException as error:
        sender.send_bytes(to_bytes(("error", f"{type(error).__name__}: {error}")))
    finally:
        os._exit(0)


def _detach_files(keep: int) -> None:
    """A fork shares its parent's file offsets, pipes and sockets. Reopen each file to read, and cut off the rest."""
    import fcntl  # which Windows lacks

    numbers = [int(name) for name in os.listdir(_OPEN_FILES)]
    unreadable = os.open(os.devnull, os.O_WRONLY)
    for number in set(numbers) - {keep, unreadable}:
        with suppress(OSError):  # the listing's own descriptor is closed by now
            is_file = stat.S_ISREG(os.fstat(number).st_mode)
            is_read = fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY
            if is_file and is_read:
                offset, own = os.lseek(number, 0, os.SEEK_CUR), os.open(f"{_OPEN_FILES}/{number}", os.O_RDONLY)
                os.lseek(own, offset, os.SEEK_SET)
                os.dup2(own, number)
                os.close(own)
            elif not os.readlink(f"{_OPEN_FILES}/{number}").endswith("random"):
                os.dup2(unreadable, number)
