"""Time rivals in turn, and measure their peak tensor memory."""

import itertools
import statistics
import time

import torch


def clock(device):
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def in_turn(rivals, device, seconds=2.0, most=200):
    """Return the median time of each of ``{name: function}``.

    They take turns, so that drift in the machine touches all alike. One that has used its ``seconds`` sits out. The
    first run is a warm-up, unless it was the only one.
    """
    times = {name: [] for name in rivals}
    for _ in range(most):
        for name, function in rivals.items():
            if sum(times[name]) < seconds:
                start = clock(device)
                function()
                times[name].append(clock(device) - start)
    return {name: statistics.median(runs[1:] or runs) for name, runs in times.items()}


def peak_bytes(function, device):
    """Return the most bytes of tensors that ``function`` holds at once, beyond those alive before it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        function()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        function()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate((e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())), initial=0))


def duration(seconds):
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def megabytes(size):
    return f"{size / 1e6:,.{0 if size >= 1e7 else 1}f} MB"


def table(*columns):
    """Print the head of a Markdown table, and return a function that prints its rows."""

    def row(*cells):
        print("| " + " | ".join(cells) + " |", flush=True)

    print()
    row(*columns)
    print("|" + "---|" * len(columns))
    return row
