"""Find the model inside a module, and the blocks inside the model, from their structure alone."""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

_WRAPPERS = re.compile(r"(^|\.)(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module|_forward_module)(?=\.|$)")


@dataclass
class Subject:
    """A model to measure."""

    root: nn.Module  # what the user handed over
    model: nn.Module  # what is called with a batch
    pretrained: Any = None  # the transformers model, inside any PEFT wrapper
    backbone: nn.Module | None = None  # the part of it whose output is the last hidden state
    blocks: list[nn.Module] = field(default_factory=list)  # in calling order; a shared block comes several times
    problem: str = ""  # why there are no blocks
    decoder: bool = False
    after_another: bool = False  # whether the plain model has other blocks before these, as a decoder has an encoder

    @property
    def config(self) -> Any:
        """The transformers configuration, if there is one."""
        return getattr(self.pretrained, "config", None)

    @property
    def seq2seq(self) -> bool:
        return bool(getattr(self.config, "is_encoder_decoder", False))


def named_modules(root: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield modules by the names that their author gave them, whatever has wrapped them since."""
    seen = set()
    for name, module in root.named_modules():
        name = _WRAPPERS.sub("", name).lstrip(".")
        if name not in seen and not hasattr(module, "_orig_mod"):
            seen.add(name)
            yield name, module


def find_subject(
    root: nn.Module, submodule: str | None = None, decoder: bool = False, lenient: bool = False
) -> Subject:
    """Find the one model in ``root``, or in its ``submodule``. If ``lenient``, several are not yet an error."""
    if not isinstance(root, nn.Module):
        raise TypeError(f"The model must be a torch.nn.Module, got {type(root).__name__}.")
    modules = dict(named_modules(root))
    if submodule is not None and submodule not in modules:
        children = [name for name in modules if name and "." not in name]
        raise ValueError(f"submodule={submodule!r} is not in {type(root).__name__}, whose children are {children}.")
    scope = {name: module for name, module in modules.items() if _within(name, submodule or "")}

    found = _outermost({name: module for name, module in scope.items() if _is_pretrained(module) or _is_peft(module)})
    stacks = {} if found else _stacks(scope)
    if len(found) > 1 or len(stacks) > 1:
        names = list(found) or _owners(list(stacks))
        problem = f"{type(root).__name__} holds several models: {names}. Pick one, as in submodule={names[0]!r}."
        if not lenient:
            raise ValueError(problem)
        return Subject(root, root, problem=problem)
    if found:
        return _pretrained_subject(root, next(iter(found.values())), decoder)
    if decoder:
        raise ValueError("decoder=True is for encoder-decoder models of transformers. Name yours with submodule=.")

    stack = next(iter(stacks), submodule or "")
    callers = [name for name, module in modules.items() if _within(stack, name) and _has_forward(module)]
    # The outermost forward in scope; or, if token ids are embedded outside the scope, the nearest one that does it.
    embedding = [name for name in callers if any(isinstance(m, nn.Embedding) for m in modules[name].modules())]
    choices = [name for name in embedding or callers if name in scope] or (embedding or callers)[::-1]
    choices = choices or [name for name, module in scope.items() if _has_forward(module)] or [""]
    problem = (
        f"No model found in {type(root).__name__}: it holds no transformers model and no list of like blocks. "
        "Name the modules to measure with layers=, or return the hidden states from forward_fn=."
    )
    first = (
        next(iter(_stacks({n: m for n, m in modules.items() if _within(n, choices[0])})), stack) if stacks else stack
    )
    blocks = list(stacks.get(stack, []))
    return Subject(root, modules[choices[0]], blocks=blocks, problem=problem, after_another=first != stack)


def _pretrained_subject(root: nn.Module, model: Any, decoder: bool) -> Subject:
    pretrained = model.get_base_model() if _is_peft(model) else model
    if not _is_pretrained(pretrained):  # PEFT around a plain model
        inner = find_subject(pretrained)
        return Subject(root, model, blocks=inner.blocks, problem=inner.problem)
    subject = Subject(root, model, pretrained, decoder=decoder)
    if subject.seq2seq:
        backbone = pretrained.get_decoder() if decoder else pretrained.get_encoder()
    elif decoder:
        raise ValueError(f"decoder=True is for encoder-decoder models, and {type(pretrained).__name__} is not one.")
    else:
        backbone = _innermost_with_embeddings(pretrained)
    subject.backbone = model if backbone is pretrained else backbone  # PEFT calls forward() on its model, past any hook
    subject.problem = (
        f"The layers of {type(pretrained).__name__} do not form one list of blocks. Use layers=[-1], name modules with "
        "layers=, or pick one part with submodule=."
    )
    lists = _outermost({name: m for name, m in backbone.named_modules() if isinstance(m, nn.ModuleList) and len(m)})
    ranked = sorted(lists.values(), key=lambda stack: len(list(stack.parameters())), reverse=True)
    # Two lists of the same length hold the parts of each layer side by side, or two towers.
    if ranked and not any(
        len(other) == len(ranked[0]) and next(other.parameters(), None) is not None for other in ranked[1:]
    ):
        blocks = list(ranked[0])
        depth = len(blocks) if subject.seq2seq else getattr(backbone.config, "num_hidden_layers", len(blocks))
        if isinstance(depth, int) and depth % len(blocks) == 0 and depth:  # more layers than blocks share them
            subject.blocks = [block for block in blocks for _ in range(depth // len(blocks))]
    return subject


def _innermost_with_embeddings(pretrained: Any) -> nn.Module:
    """Return the model without its heads and other towers."""
    try:
        embeddings = pretrained.get_input_embeddings()
    except NotImplementedError:
        return pretrained.base_model
    holders = [m for m in pretrained.modules() if _is_pretrained(m) and any(e is embeddings for e in m.modules())]
    return holders[-1] if holders else pretrained.base_model


def _stacks(scope: dict[str, nn.Module]) -> dict[str, Any]:
    """Return the outermost lists of blocks: of modules that have parts or, if they are most of the model, of any."""
    composite, simple = {}, {}
    everything = len(list(next(iter(scope.values())).parameters()))
    for name, module in scope.items():
        if not isinstance(module, nn.ModuleList | nn.Sequential) or next(module.parameters(), None) is None:
            continue
        blocks = [dict(named_modules(block))[""] for block in module]
        alike = len(set(map(type, blocks))) == 1
        if all(next(block.children(), None) is not None for block in blocks):
            if alike or isinstance(module, nn.ModuleList):  # a Sequential of unlike parts is a whole model
                composite[name] = module
        elif alike and not isinstance(blocks[0], nn.Embedding) and 2 * len(list(module.parameters())) > everything:
            simple[name] = module
    return _outermost(composite or simple)


def _owners(names: list[str]) -> list[str]:
    """Shorten each name to the first module that holds no other."""
    paths = [name.split(".") for name in names]
    prefixes = [[".".join(path[: end + 1]) for end in range(len(path))] for path in paths]
    return [next(p for p in own if sum(_within(name, p) for name in names) == 1) for own in prefixes]


def _outermost(modules: dict[str, Any]) -> dict[str, Any]:
    return {
        name: m for name, m in modules.items() if not any(name != other and _within(name, other) for other in modules)
    }


def _within(name: str, ancestor: str) -> bool:
    return not ancestor or name == ancestor or name.startswith(ancestor + ".")


def _has_forward(module: nn.Module) -> bool:
    owner = next(cls for cls in type(module).__mro__ if "forward" in vars(cls))
    return owner is not nn.Module and owner.__name__ != "LightningModule"


# A model of a library that was never imported cannot exist, so neither library is imported to ask.
def _is_pretrained(module: nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ()))


def _is_peft(module: nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get("peft"), "PeftModel", ()))
