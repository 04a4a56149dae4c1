"""Lightning's sharded strategies for CPU processes. FSDP1's and DeepSpeed's insist on CUDA in a few places."""

import os
import sys
from argparse import Namespace
from types import SimpleNamespace

import torch
from lightning.pytorch import strategies
from torch.distributed.fsdp import FullyShardedDataParallel


class FSDP1(strategies.FSDPStrategy):
    def _setup_model(self, model):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **self.kwargs)


class ZeRO(strategies.DeepSpeedStrategy):
    def __init__(self, stage):
        os.environ["DS_ACCELERATOR"] = "cpu"
        import deepspeed  # noqa: F401

        sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # a kernel that it would compile
        rank = int(os.environ["RANK"])
        strategies.deepspeed.argparse = SimpleNamespace(Namespace=lambda device_rank: Namespace(device_rank=rank))
        buckets = dict.fromkeys(["reduce_bucket_size", "allgather_bucket_size"], 10_000)
        zero = {"stage": stage, "stage3_param_persistence_threshold": 0, **buckets}
        config = {"zero_optimization": zero, "zero_allow_untested_optimizer": True, "train_micro_batch_size_per_gpu": 4}
        super().__init__(config=config)

    setup_environment = strategies.DDPStrategy.setup_environment

    def setup_distributed(self):
        self.set_world_ranks()
        sys.modules["deepspeed"].init_distributed("gloo")


def strategy(kind, block_types):
    if kind == "fsdp2":
        return strategies.ModelParallelStrategy(2, 1, process_group_backend="gloo")
    if kind.startswith("fsdp1"):
        return FSDP1(auto_wrap_policy=block_types, use_orig_params=kind == "fsdp1")
    return ZeRO(int(kind[-1]))
