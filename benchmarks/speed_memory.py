"""Peak memory: of a measurement at a large vocabulary and a long context, and of a Metric at its cap."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
from speed_training import start_monitor, train_step
from timing import megabytes, peak_bytes, table
from transformers import AutoModelForCausalLM, LlamaConfig

from lightning_softentropy import InformationStructure, StructureMonitor
from lightning_softentropy import functional as F

# Vocabulary, width, and the shape of a batch.
MODELS = [(128_256, 256, (2, 1024)), (4096, 128, (1, 32768))]


def model_peaks(vocabulary, width, shape, args):
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=vocabulary, max_position_embeddings=shape[1], **sizes)
    model = AutoModelForCausalLM.from_config(config).to(args.device)
    batches = list((args.ids[:32768] % vocabulary).reshape(-1, *shape).to(args.device))
    measurement = peak_bytes(partial(start_monitor, StructureMonitor(batches), model, None), args.device)
    step = partial(train_step, lambda batch: model(**batch).loss, torch.optim.SGD(model.parameters(), 0), batches[0])
    return measurement, peak_bytes(step, args.device)


def resident_bytes(field):
    """Read this process's resident memory, now (VmRSS) or at its peak (VmHWM). It includes NumPy's arrays."""
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return 1024 * int(line.split()[1])


def metric_peak(ids, subspace_dim):
    """Return a Metric's cap, and how far resident memory rises when it is given half as much again and computes."""
    z, metric = torch.randn(4096, 768), InformationStructure(768, subspace_dim=subspace_dim)
    before = resident_bytes("VmRSS")
    for batch in range(3 * metric.max_positions // 2 // len(z)):
        start = batch * len(z) % (len(ids) - len(z))
        metric.update(z, F.ngram_labels(ids[start : start + len(z)]))
    metric.compute()
    return metric.max_positions, resident_bytes("VmHWM") - before


def memory(args):
    row = table("Llama of 2 layers", "Batch", "Set-up and first measurement", "Training step")
    for vocabulary, width, shape in MODELS:
        peaks = model_peaks(vocabulary, width, shape, args)
        row(f"Width {width}, vocabulary {vocabulary:,}", f"{shape[0]} x {shape[1]:,}", *map(megabytes, peaks))
    row = table("`InformationStructure` past its cap", "Cap", "Peak resident memory added")
    for subspace_dim in (None, 32):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            cap, peak = process.submit(metric_peak, args.ids, subspace_dim).result()
        row("Width 768" + ", subspaces" * bool(subspace_dim), f"{cap:,}", f"{peak / 2**20:,.0f} MiB")
