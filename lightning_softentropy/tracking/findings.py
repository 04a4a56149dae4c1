"""What a run's measurements mean: its problems and its milestones."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch

from ..analysis.experiments import Experiments
from ..analysis.measurement import Measurement
from ..analysis.report import in_summary
from .history import History
from .milestones import context_onset, token_peak
from .updates import Updates

Kind = Literal["nan", "collapse", "sees_future", "copies_input", "not_learning", "token_peak", "context_onset"]
MILESTONES = ("token_peak", "context_onset")

_ONE_DIRECTION = 0.001  # an entropy
_STEPS_IN_ONE_DIRECTION = 50  # with no warm-up, a healthy run may be there for ten or twenty
_NEARLY_ONE_DIRECTION = 0.01
_NO_STRUCTURE = 0.05  # the share of all n-grams together
_STEPS_TO_RECOVER = 300  # from a lesser fall
_FEWEST_TO_COPY = 16  # steps
_MOSTLY_TOKENS = 0.6  # a token share of the last layer at which it is worth asking what the head predicts


@dataclass(frozen=True)
class Finding:
    """Something that was seen in a run.

    Attributes:
        kind: One of the problems ``nan``, ``collapse``, ``sees_future``, ``copies_input`` and ``not_learning``, or of
            the milestones ``token_peak`` and ``context_onset``.
        step: When it was first seen.
        layer: Where: an index, or a name if the monitor's layers have names.
        message: What was seen and, for a problem, what to check.
    """

    kind: Kind
    step: int
    layer: int | str
    message: str

    @property
    def is_problem(self) -> bool:
        return self.kind not in MILESTONES


class Diagnosis:
    """Looks at a run after each measurement. Every rank makes the same calls, and finds the same."""

    def __init__(self, optimizers: Callable[[], Iterable[Any]]) -> None:
        self.optimizers = optimizers
        self._updates = Updates()
        self._experiments: Experiments | None = None
        self._measurement: Measurement | None = None
        self._is_causal: bool | None = None
        self._odds: float | None = None  # at the last measurement

    def findings(
        self, known: list[Finding], history: History, measurement: Measurement, is_last: bool
    ) -> list[Finding]:
        """Return a run's findings so far, in the order of their steps. A problem, once found, stays."""
        history = history.since(history.num_outdated)
        if not history.steps:
            return known
        if measurement is not self._measurement:
            self._measurement, self._experiments = measurement, Experiments(measurement)
        problems = {finding.kind: finding for finding in known if finding.is_problem}
        checks: dict[Kind, Callable[[], Finding | None]] = {
            "nan": lambda: _nan(history),
            "collapse": lambda: _collapse(history, is_last),
        }
        if not is_last:  # the last measurement has been through these already
            checks["sees_future"] = lambda: self._sees_future(history)
            checks["copies_input"] = lambda: self._copies_input(history)
            checks["not_learning"] = lambda: self._not_learning(history, measurement)
        for kind, check in checks.items():
            if kind not in problems and "nan" not in problems and (finding := check()):
                problems[kind] = finding
        # A broken model's curves may look like progress, so its milestones are those from well before the problem.
        broken = [finding.step for finding in problems.values() if finding.kind != "not_learning"]
        milestones = list(_milestones(history))
        if broken:
            milestones = [f for f in known if not f.is_problem and f.step + _STEPS_TO_RECOVER <= min(broken)]
        if problems.keys() & {"sees_future", "copies_input"}:  # which were there from the start
            milestones = []
        return sorted([*problems.values(), *milestones], key=lambda finding: finding.step)

    def _sees_future(self, history: History) -> Finding | None:
        experiments = self._experiments
        if experiments is None or not experiments.are_possible or experiments.is_masked or self._is_causal:
            return None
        if self._is_causal is None:
            influence = experiments.influence(only_at_the_end=True)
            if influence is None or not max(influence.after.max(), influence.before.max()) > 0:
                return None  # positions do not yet affect each other, as with blocks that start at zero
            leaks = influence.before > 0.1 * influence.after.max()
            self._is_causal = not leaks.any()
            if leaks.any() and experiments.predicts_next_token():
                first = int((influence.before > 0.01 * influence.before.max()).nonzero()[0])
                return _future(history, first, "Changing a later token moves the earlier states")
            return None
        # Nothing says that it predicts the next token, unless its states come to depend on that more than on their own.
        influence = experiments.influence(only_at_the_end=False)
        if influence is None:
            return None
        follows_next = influence.before > torch.maximum(influence.own, 2 * influence.after)
        if not follows_next.any():
            return None
        return _future(history, int(follows_next.nonzero()[0]), "The next token, more than their own, sets the states")

    def _copies_input(self, history: History) -> Finding | None:
        before, self._odds = self._odds, None
        if self._experiments is None or not self._is_causal or "share/token" not in history.keys:
            return None
        share = float(history.by_layer("share/token")[-1, -1])
        if share > _MOSTLY_TOKENS:
            self._odds = self._experiments.own_token_odds()
        # Tied embeddings also start out predicting their own token, but training then makes them less sure of it.
        if before is None or self._odds is None or self._odds <= max(before, 0) or history.steps[-1] < _FEWEST_TO_COPY:
            return None
        step, layer = history.steps[-1], history.layer(len(history.layers) - 1)
        message = (
            f"The model has learnt to predict each position's own token by step {step} (token share {share:.2f} in "
            f"layer {layer}). Check that the targets are shifted by one position, exactly once."
        )
        return Finding("copies_input", step, layer, message)

    def _not_learning(self, history: History, measurement: Measurement) -> Finding | None:
        step = history.steps[-1]
        stuck = self._updates.stuck(step, measurement.runtime, measurement.probe.runner.layout, self.optimizers())
        if stuck is None:
            return None
        layers = f"layer {stuck.layers[0]}" if len(stuck.layers) == 1 else f"layers {', '.join(stuck.layers)}"
        if stuck.in_optimizer:
            advice = f"They seem to get no gradient: look for a detach() or no_grad() after layer {stuck.layers[-1]}."
        else:
            advice = "They are in no optimiser: add them, or set requires_grad=False if they are meant to be frozen."
        message = f"The trainable weights of {layers} did not change from step {stuck.since} to {step}. {advice}"
        return Finding("not_learning", step, int(stuck.layers[-1]), message)


def _future(history: History, slot: int, seen: str) -> Finding:
    layer = history.layer(slot)
    message = (
        f"{seen} of layer {layer}, so the model can read the token that it is to predict. Check the causal mask, and "
        "any convolution, pooling or normalisation along the sequence."
    )
    return Finding("sees_future", history.steps[-1], layer, message)


def _nan(history: History) -> Finding | None:
    slots = history.by_layer("entropy")[-1].isnan().nonzero()
    if not len(slots):
        return None
    step, layer = history.steps[-1], history.layer(int(slots[0]))
    if step == 0:
        advice = "Check the initial weights, the precision, and rows whose every position is masked."
    else:
        advice = "Check the learning rate, gradient clipping and the precision, and resume from an earlier checkpoint."
    return Finding("nan", step, layer, f"The states are not finite at step {step}, from layer {layer} on. {advice}")


def _collapse(history: History, is_last: bool) -> Finding | None:
    """A layer has collapsed if it stays in one direction, or has lost what it had for longer than a dip lasts."""
    entropy, steps = history.by_layer("entropy"), history.steps
    has_ngrams = "share/residual" in history.keys
    structure = 1 - history.by_layer("share/residual") if has_ngrams else torch.ones_like(entropy)
    is_narrow = _has_fallen(entropy, _NEARLY_ONE_DIRECTION) & ~_is_rising(entropy) & ~_is_rising(structure)
    is_empty = _has_fallen(structure, _NO_STRUCTURE) & ~_is_rising(structure)
    signs = [
        (entropy < _ONE_DIRECTION, 0 if is_last else _STEPS_IN_ONE_DIRECTION, "all point the same way"),
        (is_narrow, _STEPS_TO_RECOVER, "nearly all point the same way"),
        (is_empty, _STEPS_TO_RECOVER, "no longer depend on the tokens at or just before their position"),
    ]
    for is_low, patience, seen in signs:
        for slot in is_low[-1].nonzero()[:, 0].tolist():
            start = steps[-int(is_low[:, slot].flip(0).cumprod(0).sum())]
            if steps[-1] - start >= patience:
                return _collapsed(history, slot, start, seen)
    return None


def _has_fallen(values: torch.Tensor, limit: float) -> torch.Tensor:
    """Mark values below a limit, in layers that were once well above it."""
    return (values < limit) & (values.nan_to_num().cummax(0).values > 4 * limit)


def _is_rising(values: torch.Tensor) -> torch.Tensor:
    """Mark the layers whose value has grown at both of the last two measurements."""
    latest = values[-3:]
    return (latest[1:] > 1.05 * latest[:-1]).all(0) & (latest[0] > 0)


def _collapsed(history: History, slot: int, start: int, seen: str) -> Finding:
    layer, entropy = history.layer(slot), abs(float(history.by_layer("entropy")[-1, slot]))
    if start == 0:
        advice = "That was so before any training: check the initial weights, above all large biases."
    else:
        advice = "Check whether the learning rate is too high or the warm-up too short."
    now = f", and still do at step {history.steps[-1]}" if history.steps[-1] > start and "point" in seen else ""
    message = f"Layer {layer} has collapsed at step {start}: its vectors {seen}{now} (entropy {entropy:.3f}). {advice}"
    return Finding("collapse", start, layer, message)


def _milestones(history: History) -> Iterator[Finding]:
    slots = in_summary(history.layers)
    if "share/token" in history.keys:
        shares = history.curve("share/token")
        if (peak := token_peak(shares, history.error("share/token"))) is not None:
            falls = history.by_layer("share/token")[peak] - history.by_layer("share/token")[-1]
            step, layer = history.steps[peak], history.layer(slots[int(falls[slots].argmax())])
            message = (
                f"The token share peaked at step {step}, at {shares[peak]:.2f}, and has since fallen most in layer "
                f"{layer}. The model has told its tokens apart, and now spends its space on other things."
            )
            yield Finding("token_peak", step, layer, message)
    if "share/bigram" in history.keys:
        onset = context_onset(history.curve("share/bigram"), history.error("share/bigram"))
        if onset is not None:
            step = history.steps[onset]
            layer = history.layer(slots[int(history.by_layer("share/bigram")[onset, slots].argmax())])
            message = (
                f"Context counts from step {step}, most in layer {layer}: a token's vector now depends on its "
                "neighbour. The bigram share should go on rising."
            )
            yield Finding("context_onset", step, layer, message)
