"""What each tag means, for people who have not read the paper."""

from ..functional.labels import ngram_order

_MEASURES = {
    "entropy": "How evenly the hidden states use all directions: 0 if they point one way, 1 if they use all alike.",
    "variation": "How much the states differ where {set} is the same. It is 0 if that fixes the state.",
    "regularity": "Entropy less variation: how far knowing {set} narrows down the state, for rare and common alike.",
    "information": "How much the states say about {set}, in the unit of the entropy.",
    "disentanglement": "The part of the states' spread that {set} explains, from 0 to 1.",
    "share": "The part of the states' spread that {set} explains and no shorter n-gram does.",
    "coverage": "The part of the probe in which {set} occurs more than once: the evidence behind its values.",
    "optimality": "What the states say about the tokens to come, over what they say about {set}.",
    "mean_cosine": "The mean cosine between two positions' states: 1 if they point one way.",
    "effective_rank": "About how many dimensions the states use.",
}
_RESIDUAL = "The part of the states' spread that no n-gram explains: position, far context and noise."
_GROUPS = {
    "_plugin": "The paper's own form, which depends on the width and the amount of text.",
    "_subspace": "Measured in slices of the states, and averaged.",
    "_stderr": "This is the standard error of that value.",
}
PICTURES = {
    "0_overview": "The run at a glance, with its findings. Start here.",
    "layers": "Each layer's values over the run. The colour scales are the same in every run.",
    "shares": "What the hidden states encode, stacked over the run.",
    "information_plane": "What the states say about the input, against what they say about the tokens to come.",
}


def describe(prefix: str, tag: str) -> str:
    """Return the description of a scalar's tag."""
    group, _, key = tag[tag.index(prefix) + len(prefix) :].partition("/")
    forms = [_GROUPS[name] for name in (group, "_plugin" if key.startswith("plugin/") else "") if name in _GROUPS]
    measure, _, name = key.removeprefix("plugin/").partition("/")
    meaning = _RESIDUAL if name == "residual" else _MEASURES[measure].format(set=_in_words(name))
    return " ".join([meaning, *forms, "It is the mean over layers."])


def _in_words(name: str) -> str:
    order = ngram_order(name)
    if order is None:
        return "the label"
    if name.startswith("next_"):
        return "the next token" if order == 1 else f"the run of the next {order} tokens"
    return "the token" if order == 1 else f"the run of {order} tokens"
