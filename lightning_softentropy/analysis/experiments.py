"""Direct tests of a model on a few sequences of its probe: which tokens a state depends on, and what it predicts."""

import re
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..capture.windows import windows
from ..functional.numerics import on_cpu, product
from .measurement import Measurement

_MOST_POSITIONS = 512
_SPACING = 8  # between the tokens that are changed at once
_PREDICTS_NEXT = re.compile(r"ForCausalLM$|LMHeadModel$")


class Influence(NamedTuple):
    """How far a changed token moves each layer's direction, as ``(layers,)`` medians."""

    before: Tensor  # at the position before it
    own: Tensor
    after: Tensor


class Experiments:
    """Every rank runs the same experiments, and takes rank 0's results."""

    def __init__(self, measurement: Measurement) -> None:
        self.runtime = measurement.runtime
        self.runner = measurement.probe.runner
        self.is_masked = measurement.is_masked
        piece = measurement.whole[0]
        if not measurement.in_step and piece.text.ids is not None:
            rows = min(
                max(_MOST_POSITIONS // piece.text.mask.shape[1], 1), *self.runtime.ranks.gather(measurement.most_rows)
            )
            with self.runtime.isolated():
                piece = measurement.probe.split(piece, rows, most=1)[0]
        self.piece = piece

    @property
    def are_possible(self) -> bool:
        """Whether there is an embedding at which tokens can be changed."""
        return bool(self.runner.layout.tokens)

    @on_cpu()
    def predicts_next_token(self) -> bool:
        """Whether the model's class or its batches say that it is trained on the next token."""
        layout, (ids, mask, _) = self.runner.layout, self.piece.text
        model = layout.model
        if self.is_masked or ids is None:
            return False
        if getattr(model.config, "is_encoder_decoder", False):
            return model.decoder
        if model.pretrained is not None and _PREDICTS_NEXT.search(type(model.pretrained).__name__):
            return True
        content, has_next = self.piece.batch.content, mask[:, 1:]
        for window, targets in windows(content, ids.shape, layout.time_first):
            spare = window.source(content).shape[1 - window.time_first] - ids.shape[1]
            if spare <= 1 and has_next.any() and torch.equal(targets[:, :-1][has_next], ids[:, 1:][has_next]):
                return not torch.equal(targets, ids)
        return False

    def _states(self, ids: Tensor, slots: list[int], where: Tensor) -> list[Tensor]:
        states: dict[int, Tensor] = {}

        def receive(slot: int, state: Tensor) -> None:
            states[slot] = state[where.to(state.device)].float()

        piece = self.piece
        with self.runtime.isolated():  # each pass starts from the same state of the model
            text = piece.text._replace(ids=ids)
            self.runtime.ranks.together(lambda: self.runner.run(piece.batch, piece.number, text, slots, receive))
        return [states[slot] for slot in slots]

    def influence(self, only_at_the_end: bool) -> Influence | None:
        """Change some tokens and watch the states around them. At the end of a row, even a prefix model is causal."""
        ids, mask, starts = self.piece.text
        assert ids is not None
        with on_cpu():
            joined = mask & ~starts & mask.roll(1, 1)  # to the position before
            inner = joined & joined.roll(-1, 1)
            if only_at_the_end:
                chosen = inner & (inner.cumsum(1) == inner.sum(1, keepdim=True))
            else:
                chosen = inner & (torch.arange(ids.shape[1]) % _SPACING == 1)
            others = ids[mask].roll(1 + _SPACING // 2)[chosen[mask]]
            others = torch.where(others == ids[chosen], ids[mask].max(), others)
            changed = ids.masked_scatter(chosen, others)
            chosen &= changed != ids
            around = chosen | chosen.roll(1, 1) | chosen.roll(-1, 1)
        if not chosen.any():
            return None
        slots = list(range(len(self.runner.layout.layers)))
        moves = [
            (nn.functional.normalize(new, dim=-1) - nn.functional.normalize(old, dim=-1)).norm(dim=-1).view(-1, 3)
            for old, new in zip(*(self._states(tokens, slots, around) for tokens in (ids, changed)), strict=True)
        ]
        return self.runtime.ranks.broadcast(Influence(*torch.stack(moves).median(1).values.cpu().T))

    def _head_weight(self) -> Any:
        """Return the weights that score the vocabulary. A model with no head of any kind reads out by its embedding."""
        layout = self.runner.layout
        table = getattr(layout.tokens[0].owner, "weight", None)
        in_layers = {module for part in layout.parts.values() for module in part.modules()}
        heads = [m for m in self.runtime.root.modules() if isinstance(m, nn.Linear) and m not in in_layers]
        if table is None or not heads:
            return table
        return next((head.weight for head in heads if head.out_features == table.shape[0]), None)

    def own_token_odds(self) -> float | None:
        """Return the median log-odds that the head's weights give a position's own token, if they are at hand.

        Only the weights are read, for a hundred or so positions: no code of the user's head or loss runs.
        """
        layout, (ids, mask, _) = self.runner.layout, self.piece.text
        last = [slot for slot, layer in enumerate(layout.layers) if layer.is_last]
        weight = self._head_weight()
        if not last or ids is None or weight is None or self.runtime.wrapper is not None:
            return None
        with on_cpu():
            where = mask & (ids != ids.roll(-1, 1))  # where the next token is the same, copying is right
            if 2 * where.sum() < mask.sum():  # and in text that mostly repeats, it is the best bet anywhere
                return None
            where &= where.flatten().cumsum(0).view_as(mask) <= 128
        (z,) = self._states(ids, last, where)
        weight = weight.detach().full_tensor() if hasattr(weight, "full_tensor") else weight.detach()
        if weight.shape[-1] != z.shape[-1]:
            return None
        logits = product(z.to(weight.device, weight.dtype), weight.T).float()
        own = ids[where][:, None].to(logits.device)
        odds = logits.gather(1, own)[:, 0] - logits.scatter(1, own, -torch.inf).logsumexp(1)
        return self.runtime.ranks.broadcast(float(odds.median()))
