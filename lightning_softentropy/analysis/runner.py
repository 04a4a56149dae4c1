"""Run a model on batches: to read their text, or to pass on its hidden states."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..capture.batches import Batch
from ..capture.calls import steps_without_trainer
from ..capture.discovery import discover
from ..capture.listener import Pass
from ..capture.models import find_model
from ..capture.padding import Text, batch_tokens, read_text
from ..capture.runtime import Runtime, Step
from ..capture.windows import Window, find_window
from .options import Settings


class Runner:
    """Learns a model's layout from one batch, so that a mistake in the set-up shows at once.

    Its methods must be called inside ``runtime.isolated()``.

    Args:
        steps: The user's own, in the order in which to try them.
    """

    def __init__(self, runtime: Runtime, settings: Settings, steps: Sequence[Step], batch: Batch) -> None:
        self.runtime = runtime
        self.settings = settings
        model = find_model(runtime.root, settings.submodule, settings.decoder)
        keys = [source for source in settings.label_sources().values() if not callable(source)]
        others = steps_without_trainer(model, settings.forward_fn, settings.pad_token_id, keys)
        steps = others if settings.forward_fn is not None else [*steps, *others]
        self.step, self.layout = discover(runtime, model, steps, batch, settings.layers)
        for view in settings.views().values():
            for layer in self.layout.layers:
                view.shape(layer.width)

    def _begin(self, batch: Batch, number: int) -> tuple[Tensor | None, Tensor, Pass] | None:
        """Run a step until its tokens and masks are known, which is before the first block.

        Returns its ids, if it has any, and a tensor with the shape of its positions; or None if it calls no model.
        """
        layout = self.layout
        ids = batch_tokens(layout, batch.content)
        states: list[Tensor] = []
        has_tokens = bool(layout.tokens) or ids is not None
        heard = Pass(layout, [] if has_tokens else [0], lambda _, state: states.append(state))
        if heard.due:
            self.runtime.run(self.step, batch, number, heard)
        if heard.ids is not None:
            ids = heard.ids
        if ids is not None:
            return ids, ids, heard
        if not states:
            return None
        return None, torch.empty(layout.line_up(0, states[0], None).shape[:2], device="cpu"), heard

    def shape(self, batch: Batch, number: int) -> torch.Size | None:
        """Return the ``(sequences, positions)`` that the step reads of a batch, with no host sync."""
        begun = self._begin(batch, number)
        return None if begun is None else begun[1].shape[:2]

    def read(self, batch: Batch, number: int) -> tuple[Text, Window | None] | None:
        """Return a batch's text on the CPU, and where in the batch it lies; or None if its step calls no model."""
        begun = self._begin(batch, number)
        if begun is None:
            return None
        ids, like, heard = begun
        window = None
        if ids is not None:
            like = ids = ids.to("cpu", copy=True).long()
            window = find_window(batch.content, ids, self.layout.time_first)
        text = read_text(self.layout, ids, heard.told, batch.content, window, self.settings.pad_token_id, like)
        return text, window

    def run(
        self, batch: Batch, number: int, text: Text, slots: Sequence[int], receive: Callable[[int, Tensor], None]
    ) -> None:
        """Embed the text's ids, and call ``receive(slot, state)`` with each ``(sequences, positions, width)`` state."""

        def line_up(slot: int, state: Tensor) -> None:
            receive(slot, self.layout.line_up(slot, state, text.mask.shape))

        heard = Pass(self.layout, slots, line_up, text.ids)
        self.runtime.run(self.step, batch, number, heard)
        if heard.due:
            names = [self.layout.layers[slot].name for _, slot in sorted(heard.due)]
            raise RuntimeError(f"The model skipped the layers {names} on a batch.")
