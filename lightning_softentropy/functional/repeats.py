"""Find repeated text. It repeats whole vectors, which would look like context, so the adjusted values count it once."""

import math
from collections.abc import Mapping

import numpy as np

from .labels import IGNORE, input_ngrams

_WINDOW_BITS = 72  # so much text is never repeated by chance: about 9 subwords, or 16 bytes
_LONGEST_WINDOW = 128
_ODD = np.uint64(0x9E3779B97F4A7C15)


def first_occurrences(tokens: np.ndarray, starts: np.ndarray, short_windows: bool = True) -> np.ndarray:
    """Mark the positions that count, in a stream of tokens whose rows and documents begin at ``starts``.

    A position's window is its last few tokens. If that window has occurred before, none of its positions counts.
    With ``short_windows`` that includes the windows that a start cuts short, whose vectors repeat just the same.

    >>> first_occurrences(np.array([5, 6, 7, 5, 6, 8]), np.arange(6) % 3 == 0).tolist()
    [True, True, True, False, False, True]
    """
    if not len(tokens):
        return np.ones(0, dtype=bool)
    _, ranks, counts = np.unique(tokens, return_inverse=True, return_counts=True)
    shares = counts / len(tokens)
    bits = float(-(shares * np.log2(shares)).sum())
    window = math.ceil(_WINDOW_BITS / max(bits, _WINDOW_BITS / _LONGEST_WINDOW))

    index = np.arange(len(tokens))
    depth = index - np.maximum.accumulate(np.where(starts, index, 0))
    codes = np.random.default_rng(0).integers(2**64, size=len(counts), dtype=np.uint64)[ranks]
    hashes = np.zeros_like(codes)
    for back in range(window):
        hashes = (hashes ^ (hashes >> np.uint64(32))) * _ODD + np.roll(codes, back) * (depth >= back)
    repeated = np.ones(len(tokens), dtype=bool)
    repeated[np.unique(hashes, return_index=True)[1]] = False
    if not short_windows:
        repeated &= depth >= window - 1

    counts_once = ~repeated
    ends = repeated.nonzero()[0]
    for back in range(1, window):
        ends = ends[depth[ends] >= back]
        counts_once[ends - back] = False
    return counts_once


def first_occurrences_in(labels: Mapping[str, np.ndarray]) -> np.ndarray | None:
    """Do the same for the text that the longest n-gram labels spell, or return None if they spell no running text."""
    names = [name for name in input_ngrams(labels) if labels[name].shape[1] > 1]
    if not names:
        return None
    rows = labels[names[-1]]
    labelled = (rows != IGNORE).all(1)
    follows, leads = _continues(rows, labelled), _continues(rows[::-1], labelled[::-1])
    if 2 * max(follows.sum(), leads.sum()) <= labelled.sum():
        return None
    if follows.sum() >= leads.sum():
        return _first_in_rows(rows, labelled, follows)
    return _first_in_rows(rows[::-1], labelled[::-1], leads)[::-1].copy()  # n-grams that extend to the right


def _continues(rows: np.ndarray, labelled: np.ndarray) -> np.ndarray:
    """Mark the n-grams ``t[i], t[i-1], ...`` that carry on from the position before."""
    continues = np.zeros(len(rows), dtype=bool)
    continues[1:] = labelled[1:] & labelled[:-1] & (rows[1:, 1:] == rows[:-1, :-1]).all(1)
    return continues


def _first_in_rows(rows: np.ndarray, labelled: np.ndarray, continues: np.ndarray) -> np.ndarray:
    # The first n-gram of a run spells n tokens, oldest first, and each later one spells its newest.
    positions = labelled.nonzero()[0]
    back = np.arange(rows.shape[1])[::-1]
    begins = ~continues[positions, None]
    spelt = begins | (back == 0)
    first = first_occurrences(rows[positions, ::-1][spelt], (begins & (back == back[0]))[spelt])
    # The older tokens are those of the unlabelled positions before the run, if these were given.
    places, is_newest = (positions[:, None] - back)[spelt], np.broadcast_to(back == 0, spelt.shape)[spelt]
    given = is_newest | ((places >= 0) & ~labelled[places.clip(min=0)])
    counts_once = np.ones(len(rows), dtype=bool)
    counts_once[places[given]] = first[given]
    return counts_once
