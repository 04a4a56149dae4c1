"""Fit every layer's tables, and the temporaries of filling them, into a memory budget."""

import math
from typing import NamedTuple

from ..functional.tables.plan import Plan
from ..functional.tables.rows import BYTES_AT_WORK

# For each grouping of labels. Below these, a mean over layers may be more than 0.005 from the exact one.
_FEWEST_IN_ALL_LAYERS = 10_000
_FEWEST_IN_A_LAYER = 200
_FOR_TABLES = 0.75  # of the budget; the rest is for temporaries


class Fit(NamedTuple):
    """How a measurement keeps within its budget."""

    plans: list[Plan]  # of each layer
    passes: list[list[int]]  # the layers to measure in each pass over the text
    most: int  # numbers to work on at once


def fit(plan: Plan, row_numbers: list[int], other_bytes: list[int], budget: int) -> Fit:
    """Share out a budget, given how many numbers a row of each layer's tables has and what else the layer keeps.

    All labels have rows if those fit. Otherwise each layer has a sample of its own, and only if that would be too
    small are the layers spread over several passes.
    """
    room = int(_FOR_TABLES * budget)
    row_bytes = [4 * numbers for numbers in row_numbers]
    # The totals are float64, so each takes the room of a second row.
    fixed_bytes = [other + plan.num_totals * row for other, row in zip(other_bytes, row_bytes, strict=True)]
    groupings = sum(block.groupings for block in plan.blocks)
    # A sample's variance goes as 1 / its size - 1 / the number of labels, so few labels need fewer rows.
    labels = max([1, *(len(block.counts) for block in plan.blocks)])
    enough = int(1 / (len(row_bytes) / _FEWEST_IN_ALL_LAYERS + 1 / labels))
    fewest = plan.num_totals + groupings * max(enough, _FEWEST_IN_A_LAYER)
    in_one_pass = (room - min(sum(fixed_bytes), room // 2)) // sum(row_bytes)
    in_one_layer = (room - max(fixed_bytes)) // max(row_bytes)
    max_rows = min(max(in_one_pass, fewest), in_one_layer)
    if max_rows < (needed := min(plan.num_rows, plan.num_totals + groupings * _FEWEST_IN_A_LAYER)):
        least = math.ceil((needed * max(row_bytes) + max(fixed_bytes) + 1) / _FOR_TABLES)
        raise ValueError(
            f"memory_budget={budget} bytes cannot hold one layer's tables. "
            f"Raise it to {least} bytes ({math.ceil(least / 10**6)} MB) or more."
        )
    plans = [plan.within(max_rows, sample) for sample in range(len(row_bytes))]
    passes: list[list[int]] = [[]]
    used = fullest = 0
    for slot, (own, row, fixed) in enumerate(zip(plans, row_bytes, fixed_bytes, strict=True)):
        size = own.num_rows * row + fixed
        if used + size > room:
            passes.append([])
            used = 0
        passes[-1].append(slot)
        used += size
        fullest = max(fullest, used)
    return Fit(plans, passes, (budget - fullest) // BYTES_AT_WORK)
