import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_softentropy import functional as F

OFFSETS = {
    "token": [0],
    "bigram": [0, -1],
    "trigram": [0, -1, -2],
    "4gram": [0, -1, -2, -3],
    "next_token": [1],
    "next_bigram": [1, 2],
}


@given(
    st.lists(st.tuples(st.booleans(), st.integers(0, 5)), min_size=1, max_size=24),
    st.lists(st.sampled_from(list(OFFSETS)), min_size=1, unique=True),
    st.sampled_from(["left", "right"]),
)
def test_against_a_loop(cells, names, context):
    mask = [text or draw > 1 for text, draw in cells]
    positions = []
    for _, draw in cells:
        positions.append(positions[-1] + 1 if positions and draw != 3 else 0)
    ids = torch.arange(len(cells)) + 10
    offsets = {n: [abs(o) for o in OFFSETS[n]] if context == "right" else OFFSETS[n] for n in names}
    reach = [0, *(o for n in names for o in offsets[n])]
    got = F.ngram_labels(
        ids[None], torch.tensor([mask]), names=names, position_ids=torch.tensor([positions]), context=context
    )
    for i in range(len(cells)):
        span = range(i + min(reach), i + max(reach) + 1)
        whole = span[0] >= 0 and span[-1] < len(cells) and all(mask[j] for j in span)
        whole = whole and all(positions[j] == positions[j - 1] + 1 for j in span[1:])
        for name in names:
            assert got[name][0, i].tolist() == [10 + i + o if whole else -100 for o in offsets[name]]


def test_rows_do_not_run_into_each_other():
    labels = F.ngram_labels(torch.arange(8, dtype=torch.uint8).reshape(2, 4), names=["bigram"])
    assert labels["bigram"][1].tolist() == [[-100, -100], [5, 4], [6, 5], [7, 6]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"names": ["unigram"]}, "Unknown label set 'unigram'. Use token"),
        ({"input_ids": torch.ones(2, 3)}, "integers"),
        ({"attention_mask": torch.ones(3)}, "attention_mask must have shape"),
        ({"position_ids": torch.ones(4)}, "position_ids must have shape"),
        ({"context": "both"}, "left"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        F.ngram_labels(**{"input_ids": torch.ones(2, 3, dtype=torch.long), **arguments})
