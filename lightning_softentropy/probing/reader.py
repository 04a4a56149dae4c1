"""Turn a user's batch into the model's input, and say which of its positions are text."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..functional.numerics import on_cpu
from .batches import (
    PADDING_KEYS,
    Key,
    batch_first,
    describe,
    fields,
    for_user,
    input_key,
    is_tokens,
    targets,
    with_field,
)
from .masking import ignored_target
from .models import Subject
from .options import Settings
from .padding import decoder_mask, find_mask


@dataclass
class Item:
    """A batch, ready to be measured."""

    batch: Any  # the user's, unmasked
    feed: Any  # what the model is called with
    mask: Tensor  # (sequences, positions), not 0 for text, as the user's batch has it
    fed: Tensor  # the same for the model's states: padding may have been moved or cut
    ids: Tensor | None = None  # (sequences, positions)
    position_ids: Tensor | None = None


class Reader:
    """Reads the batches of one model."""

    def __init__(self, subject: Subject, settings: Settings) -> None:
        self.subject = subject
        self.settings = settings
        self.axis = 0  # the axis of the input along which the sequences lie
        self.ignored: int | None = None  # in masked text, the target of the positions that were left alone
        self.ends_in_target = False  # whether the model reads all but the last token
        self.positions: int | None = None  # of a model without tokens, unless it has one for each input step
        self._by_keyword = subject.pretrained is not None and settings.forward_fn is None

    def main(self, batch: Any) -> tuple[Key, Tensor]:
        """Return the batch's input, with its key."""
        parts = fields(batch)
        key = input_key(parts, getattr(self.subject.pretrained, "main_input_name", None))
        if key is None:
            raise ValueError(
                f"No input found in a batch that holds {describe(batch)}. Batches need a tensor of shape (batch, seq), "
                "first in a tuple or under input_ids. If the module tokenises its own text, give tokenised batches."
            )
        return key, parts[key]

    def detect_masking(self, batches: Sequence[Any]) -> None:
        """Decide once, from the first batches, whether the text is masked."""
        pairs = [(self.main(batch), fields(batch)) for batch in batches[:64]]
        found = [(ids, targets(parts, key)) for (key, ids), parts in pairs if is_tokens(ids)]
        self.ignored = ignored_target([(ids, wanted) for ids, wanted in found if wanted is not None], self.subject)

    @on_cpu()
    def read(self, batch: Any) -> Item:
        """Prepare a batch that is on the CPU."""
        key, main = self.main(batch)
        parts = fields(batch)
        if not is_tokens(main):
            item = self._without_tokens(batch, key, main)
        else:
            if self.ignored is not None and (wanted := targets(parts, key)) is not None:
                original = torch.where((wanted >= 0) & (wanted != self.ignored), wanted, main)
                batch = with_field(batch, key, original.to(main.dtype))
            parts = batch_first(fields(batch), key, bool(self.axis))
            mask = find_mask(parts, key, self.subject, self.settings.pad_token_id)
            positions = parts.get("position_ids")
            positions = positions.expand(mask.shape) if isinstance(positions, Tensor) and positions.ndim <= 2 else None
            read = (..., slice(-1 if self.ends_in_target else None))
            item = Item(
                batch, batch, mask[read], mask[read], parts[key][read], None if positions is None else positions[read]
            )
        if self._by_keyword:
            self._keywords(item, key)
        elif self.settings.forward_fn is None:
            self._arguments(item, key)
        if self.subject.decoder:
            self._decoder_side(item)
        return item

    def _without_tokens(self, batch: Any, key: Key, main: Tensor) -> Item:
        shape = (len(main), self.positions or main.shape[1])
        mask = fields(batch).get("attention_mask")
        if not isinstance(mask, Tensor) or mask.all():
            mask = torch.ones(shape, dtype=torch.bool)
        elif mask.shape != shape:
            raise ValueError(
                f"The attention_mask has shape {tuple(mask.shape)} and the states {shape}, so their padding cannot be "
                "told. Give batches without padding."
            )
        return Item(batch, batch, mask, mask)

    def _keywords(self, item: Item, key: Key) -> None:
        """Call a transformers model with what its backbone takes."""
        subject = self.subject
        assert subject.backbone is not None
        taken = {*_parameters(subject.pretrained), *_parameters(subject.backbone)}
        parts = fields(item.batch)
        feed = {name: value for name, value in parts.items() if name in taken and "label" not in str(name)}
        feed[key if key in taken else subject.pretrained.main_input_name] = parts[key]
        # A mask would let packed documents attend to each other.
        if item.ids is not None and not {"attention_mask", "position_ids"} & set(feed) and not item.mask.all():
            feed["attention_mask"] = item.mask.long()
        plain_mask = getattr(feed.get("attention_mask"), "shape", None) == item.mask.shape
        if item.ids is not None and plain_mask and item.position_ids is None and not item.mask.all():
            # With padding on the right, and no more than needed, every model numbers its positions as if unpadded.
            text = item.mask != 0
            width = text.shape[1]
            order = (torch.arange(width) + text.byte().argmax(1, keepdim=True)) % width
            order = order[:, : int(text.gather(1, order).any(0).nonzero().max()) + 1 if text.any() else 1]
            feed = {
                name: t.gather(1, order) if _shape(t) == text.shape and not str(name).startswith("decoder") else t
                for name, t in feed.items()
            }
            item.fed = item.mask.gather(1, order)
        if subject.seq2seq and not subject.decoder:
            feed = {name: value for name, value in feed.items() if not str(name).startswith("decoder")}
            feed["decoder_input_ids"] = torch.zeros(len(item.mask), 1, dtype=torch.long)
        if "use_cache" in taken:
            feed["use_cache"] = False
        item.feed = feed

    def _decoder_side(self, item: Item) -> None:
        parts = fields(item.batch)
        labels = parts.get("labels")
        ids: Any = parts.get("decoder_input_ids")
        shift = getattr(self.subject.pretrained, "prepare_decoder_input_ids_from_labels", None)
        if ids is None and (labels is None or shift is None):
            raise ValueError(f"decoder=True needs decoder_input_ids in the batch, which holds {describe(item.batch)}.")
        item.ids = ids = shift(labels) if ids is None and shift else ids
        item.mask = item.fed = decoder_mask(parts, ids, self.subject)
        item.position_ids = None
        if self._by_keyword:
            item.feed["decoder_input_ids"] = item.ids

    def _arguments(self, item: Item, key: Key) -> None:
        """Call a plain model with its input, what else it requires, and any padding mask that it names."""
        parts = fields(item.batch)
        parameters = [
            p for p in _parameters(self.subject.model).values() if p.kind < p.VAR_POSITIONAL or p.kind == p.KEYWORD_ONLY
        ]
        if parameters and parameters[0].name == "batch":
            item.feed = ((item.batch,), {})
            return
        keywords = {}
        for index, parameter in enumerate(parameters[1:], 1):
            name = parameter.name
            if (
                name in parts
                and name != key
                and (parameter.default is parameter.empty or name not in ("labels", "targets"))
            ):
                keywords[name] = parts[name]
            elif name in PADDING_KEYS and (parameter.default is parameter.empty or not item.mask.all()):
                keywords[name] = item.mask == 0
            elif name == "attention_mask":
                keywords[name] = item.mask.long()
            elif index in parts and (
                parameter.default is parameter.empty or ("mask" in name and _is_binary(parts[index]))
            ):
                keywords[name] = parts[index]
        if self.subject.after_another and any(is_tokens(v) and not _is_binary(v) for v in keywords.values()):
            raise ValueError(
                "The model reads two sequences, and the chosen blocks may follow either. Give batches with those "
                "blocks' own tokens under input_ids, and run the model with forward_fn=."
            )
        item.feed = ((parts[key],), keywords)

    def call(self, feed: Any, **more: Any) -> Any:
        """Run the model on a feed that is on its device."""
        if self.settings.forward_fn is not None:
            return self.settings.forward_fn(self.subject.root, for_user(feed))
        if self._by_keyword:
            return self.subject.model(**feed, **more)
        return self.subject.model(*feed[0], **feed[1])


def _parameters(module: Any) -> dict[str, inspect.Parameter]:
    return dict(inspect.signature(module.forward).parameters)


def _shape(value: Any) -> torch.Size | None:
    return value.shape if isinstance(value, Tensor) else None


def _is_binary(value: Any) -> bool:
    return isinstance(value, Tensor) and bool(((value == 0) | (value == 1)).all())
