"""Fit every layer's tables into a memory budget."""

from ..functional.tables.plan import Plan

# For each grouping of labels. Below these, a mean over layers may be more than 0.005 from the exact one.
_FEWEST_IN_ALL_LAYERS = 10_000
_FEWEST_IN_A_LAYER = 200


def fit(plan: Plan, row_bytes: list[int], fixed_bytes: list[int], budget: int) -> tuple[list[Plan], list[list[int]]]:
    """Return each layer's plan, and the layers to measure in each pass over the text.

    All labels have rows if those fit. Otherwise each layer has a sample of its own, and only if that would be too
    small are the layers spread over several passes.
    """
    groupings = sum(block.groupings for block in plan.blocks)
    # A sample's variance goes as 1 / its size - 1 / the number of labels, so few labels need fewer rows.
    labels = max([1, *(len(block.counts) for block in plan.blocks)])
    fewest = plan.folds.stop + groupings * max(
        int(1 / (len(row_bytes) / _FEWEST_IN_ALL_LAYERS + 1 / labels)), _FEWEST_IN_A_LAYER
    )
    in_one_pass = (budget - min(sum(fixed_bytes), budget // 2)) // sum(row_bytes)
    in_one_layer = (budget - max(fixed_bytes)) // max(row_bytes)
    max_rows = min(max(in_one_pass, fewest), in_one_layer)
    if max_rows < (needed := min(plan.num_rows, plan.folds.stop + groupings * _FEWEST_IN_A_LAYER)):
        raise ValueError(
            f"memory_budget={budget} bytes cannot hold one layer's tables. "
            f"Raise it to {needed * max(row_bytes) + max(fixed_bytes)} or more."
        )
    plans = [plan.within(max_rows, sample) for sample in range(len(row_bytes))]
    passes: list[list[int]] = [[]]
    used = 0
    for slot, (own, row, fixed) in enumerate(zip(plans, row_bytes, fixed_bytes, strict=True)):
        size = own.num_rows * row + fixed
        if used + size > budget:
            passes.append([])
            used = 0
        passes[-1].append(slot)
        used += size
    return plans, passes
