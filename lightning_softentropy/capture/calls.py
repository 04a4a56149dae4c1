"""Call a model on a batch where there is no step to observe."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .batches import Key, describe, fields, for_user, input_key, is_integer
from .hooks import forward_parameters, takes_any_keyword
from .models import Model, largest_table
from .padding import has_fixed_meaning, is_padding, mask_arguments, padding_runs, padding_token
from .runtime import Step

ForwardFn = Callable[[Any, Any], Any]

_OTHER_NAMES = {"input_mask": "attention_mask", "segment_ids": "token_type_ids"}  # those of the original BERT
_PACKING = re.compile(r"cu_seq_lens_[qk]|max_length_[qk]|seq_idx")  # transformers takes these through **kwargs
_LIKE_AN_INPUT = re.compile(r"mask|_ids$|segment|position|type")
_NO_INPUT = re.compile(r"label|target|loss|special|word_ids|^y$")


def steps_without_trainer(
    model: Model, forward_fn: ForwardFn | None, pad_token_id: int | None, label_keys: Collection[Key] = ()
) -> list[Step]:
    """Return the ways to run a model: ``forward_fn`` if there is one, or else passing on the batch's fields."""
    if forward_fn is not None:
        return [Step("forward_fn", lambda content, *_: forward_fn(model.root, for_user(content)), model.module, True)]
    name = "calling it with the batch's fields"
    if model.pretrained is not None or not any(map(has_fixed_meaning, forward_parameters(model.module))):
        return [Step(name, Call(model, pad_token_id, label_keys, False), model.module)]
    return [  # the mask that is made for it depends on which axis is time
        Step(f"{name}, {order}", Call(model, pad_token_id, label_keys, turned), model.module, time_first=turned)
        for order, turned in [("batch first", False), ("time first", True)]
    ]


@dataclass
class Call:
    """Passes on what the model takes, and refuses a batch with a field that may be an input but has no place."""

    model: Model
    pad_token_id: int | None
    label_keys: Collection[Key]
    time_first: bool

    def __call__(self, content: Any, *_: Any) -> Any:
        parts = fields(content)
        if self.model.pretrained is None and list(forward_parameters(self.model.module))[:1] == ["batch"]:
            return self.model.module(content)
        key = input_key(parts, getattr(self.model.pretrained, "main_input_name", None))
        if key is None:
            raise ValueError(
                f"No input found in a batch that holds {describe(content)}. Batches need a tensor of shape (batch, "
                "seq), first in a tuple or under input_ids. If the module tokenises text, give tokenised batches."
            )
        if self.model.pretrained is not None:
            return self.model.module(**self._for_transformers(parts, key))
        return self.model.module(parts[key], **self._for_plain_model(parts, key))

    def _for_transformers(self, parts: dict[Key, Any], key: Key) -> dict[str, Any]:
        model = self.model
        assert model.backbone is not None
        taken = set(forward_parameters(model.pretrained))
        if takes_any_keyword(model.pretrained):  # it passes them to its backbone. In transformers 4, few models do.
            taken.update(forward_parameters(model.backbone))
        places: dict[Key, str] = {name: _OTHER_NAMES.get(name, name) for name in parts if isinstance(name, str)}
        places = {n: p for n, p in places.items() if (p in taken or _PACKING.fullmatch(p)) and "label" not in p}
        text = self._text(parts, key)
        # A tuple in the model's own order, as BERT's (ids, mask, segments), shows itself by its mask.
        order = list(forward_parameters(model.pretrained))[1:3]
        is_in_order = order == ["attention_mask", "token_type_ids"] and _is_mask(parts.get(1), parts[key], text)
        if is_in_order and _is_binary(parts.get(2)) and parts[2].shape == parts[key].shape:
            places[2] = "token_type_ids"
        given = {place: parts[name] for name, place in places.items()}
        main = str(key) if key in taken else model.pretrained.main_input_name
        given[main] = parts[key].long() if is_integer(parts[key]) else parts[key]
        free = [name for name in ("attention_mask", "token_type_ids", "position_ids") if name in taken - set(given)]
        self._refuse_leftovers(parts, key, places, text, free)

        packed = "position_ids" in given or any(map(_PACKING.fullmatch, given))  # a mask would let documents mix
        if "attention_mask" in free and not packed and text is not None and not text.all():
            given["attention_mask"] = text.long()
        if model.decoder and "decoder_input_ids" not in given:
            shift = getattr(model.pretrained, "prepare_decoder_input_ids_from_labels", None)
            if "labels" not in parts or shift is None:
                raise ValueError(f"decoder=True needs decoder_input_ids in the batch, which holds {describe(parts)}.")
            given["decoder_input_ids"] = shift(parts["labels"])
        if "use_cache" in taken:
            given["use_cache"] = False
        return given

    def _for_plain_model(self, parts: dict[Key, Any], key: Key) -> dict[str, Any]:
        parameters = list(forward_parameters(self.model.module).values())[1:]
        by_place = {_OTHER_NAMES.get(str(name), name): name for name in parts} | {name: name for name in parts}
        places: dict[Key, str] = {}
        for index, parameter in enumerate(parameters, start=1):
            name, required = parameter.name, parameter.default is parameter.empty
            is_mask = name in mask_arguments([name]) and "pad" not in name and _is_binary(parts.get(index))
            if name in by_place and by_place[name] != key and (required or not _NO_INPUT.search(name)):
                places[by_place[name]] = name
            elif index in parts and (required or is_mask):
                places[index] = name
        given = {place: parts[name] for name, place in places.items()}
        free = [p.name for p in parameters if p.name not in given and _LIKE_AN_INPUT.search(p.name)]
        text = self._text(parts, key)
        if "attention_mask" in parts and any(map(has_fixed_meaning, free)):
            places["attention_mask"] = "its mask"
        self._refuse_leftovers(parts, key, places, text, free)
        for name in free:
            if text is not None and name in ("attention_mask", "key_padding_mask", "src_key_padding_mask"):
                given[name] = text.long() if name == "attention_mask" else ~text
        return given

    def _text(self, parts: dict[Key, Any], key: Key) -> Tensor | None:
        """Return which ``(batch, seq)`` positions are text, if a mask or a named padding token says so."""
        ids = parts[key]
        if not is_integer(ids) or ids.ndim != 2:
            return None
        if isinstance(mask := parts.get("attention_mask"), Tensor) and mask.shape == ids.shape:
            return (mask.T if self.time_first else mask) != 0
        pad = named_padding_token(self.model, self.pad_token_id)
        ids = (ids.T if self.time_first else ids).long()
        others = {name: value for name, value in parts.items() if name != key}
        unnamed = [value for name, value in others.items() if isinstance(name, int) or mask_arguments([name])]
        for value in unnamed:
            if _is_binary(value) and value.shape == parts[key].shape:
                value = value.T if self.time_first else value
                for padding in (value == 0, value == 1):
                    if is_padding(ids, padding):
                        return ~padding
        return None if pad is None else ~padding_runs(ids, pad, self.model.config)

    def _refuse_leftovers(
        self, parts: dict[Key, Any], key: Key, places: Collection[Key], text: Tensor | None, free: Sequence[str]
    ) -> None:
        ids = parts[key]
        for name, value in parts.items():
            unplaced = name != key and name not in places and name not in self.label_keys
            named_so = isinstance(name, int) or (_LIKE_AN_INPUT.search(name) and not _NO_INPUT.search(name))
            shaped_so = isinstance(value, Tensor) and value.shape == ids.shape and is_integer(ids)
            if free and unplaced and named_so and shaped_so and not _says_nothing_new(value, ids, text):
                raise ValueError(
                    f"The batch's field {name!r} looks like an input, and could be the model's {' or '.join(free)}. "
                    "Give batches as mappings with the model's own names, or leave the field out."
                )


def named_padding_token(model: Model, pad_token_id: int | None) -> int | None:
    """Return the padding token, before the model has been seen to run."""
    largest = largest_table(model.module)
    return padding_token(model.config, getattr(largest, "padding_idx", None), pad_token_id)


def _says_nothing_new(value: Tensor, ids: Tensor, text: Tensor | None) -> bool:
    """Whether a field holds targets, or marks just the padding that is known already."""
    value, ids = value.long(), ids.long()
    shifted = torch.equal(value[:, :-1], ids[:, 1:]) or torch.equal(value[:-1], ids[1:])
    if shifted or torch.equal(value, ids) or (value < 0).any():
        return True
    text = torch.ones_like(ids) if text is None else text.long()
    return any(torch.equal(value, known) for known in (text, 1 - text, text.T, 1 - text.T))


def _is_mask(value: Any, ids: Tensor, text: Tensor | None) -> bool:
    wanted = torch.ones_like(ids, dtype=torch.bool) if text is None else text
    return _is_binary(value) and torch.equal(value.bool(), wanted)


def _is_binary(value: Any) -> bool:
    return isinstance(value, Tensor) and bool(((value == 0) | (value == 1)).all())
