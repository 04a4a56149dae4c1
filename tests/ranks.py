"""Run a function on several real processes."""

import multiprocessing
import os
import socket
import tempfile
import time
import warnings
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from tests.versions import let_fsdp2_run_on_cpu

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["lightning", "pytorch_lightning", "datasets", "transformers.models.gpt2.modeling_gpt2"]
)


def _main(rank, world, port, folder, cwd, function, args):
    os.chdir(cwd)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE=str(world))
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(world))
    torch.set_num_threads(1)
    torch.manual_seed(0)
    for category in (DeprecationWarning, FutureWarning, PendingDeprecationWarning):  # pytest's filters are not here
        warnings.filterwarnings("error", category=category, module="lightning_softentropy")
    let_fsdp2_run_on_cpu()
    dist.init_process_group("gloo", timeout=timedelta(seconds=90))
    torch.save(function(rank, *args), Path(folder) / str(rank))
    dist.barrier()
    os._exit(0)


def on_ranks(function, *args, world=2, timeout=150):
    """Return ``function(rank, *args)`` of each rank. A hang fails the test."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        shared = (world, port, folder, os.getcwd(), function, args)
        processes = [_context.Process(target=_main, args=(rank, *shared)) for rank in range(world)]
        for process in processes:
            process.start()
        deadline = time.monotonic() + timeout
        try:
            for process in processes:
                process.join(max(deadline - time.monotonic(), 0))
            assert [process.exitcode for process in processes] == [0] * world
        finally:
            for process in processes:
                process.kill()
        return [torch.load(Path(folder) / str(rank), weights_only=False) for rank in range(world)]
