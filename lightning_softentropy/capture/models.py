"""Find the model inside a module, and the modules that may be its blocks. Which of them are, only running it shows."""

import re
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torchmetrics import Metric

from .internals import WRAPPED

_WRAPPED_NAME = re.compile(rf"(^|\.)({'|'.join(WRAPPED)})(?=\.|$)")
CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
Modules = dict[str, nn.Module]


@dataclass
class Model:
    """A model to measure."""

    root: nn.Module  # what the user handed over
    module: nn.Module  # what is called with a batch, where there is no step to observe
    blocks: list[nn.Module] = field(default_factory=list)
    problem: str = ""  # what to say if no block is found, or none runs
    pretrained: Any = None  # the transformers model, inside any PEFT wrapper
    backbone: nn.Module | None = None  # the part of it whose output is the last hidden state
    decoder: bool = False
    scope: set[nn.Module] = field(default_factory=set)  # the modules of the chosen submodule
    is_alone: bool = True  # whether the root has no other stack of blocks, which might read another sequence

    @property
    def config(self) -> Any:
        """The transformers configuration, if there is one."""
        return getattr(self.pretrained, "config", None)

    @property
    def has_prompt(self) -> bool:
        """Whether PEFT puts virtual tokens before the text."""
        return bool(getattr(getattr(self.module, "active_peft_config", None), "is_prompt_learning", False))


def unwrapped(module: nn.Module) -> nn.Module:
    """Return the module that its author wrote, whatever has wrapped it since."""
    inner = [child for name, child in module.named_children() if name in WRAPPED]
    return unwrapped(inner[0]) if inner else module


def named_modules(root: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield modules by the names that their author gave them. Of a wrapped one, it is the outermost wrapper."""
    seen = set()
    for name, module in root.named_modules():
        name = _WRAPPED_NAME.sub("", name).lstrip(".")
        if name not in seen:
            seen.add(name)
            yield name, module


def is_table(module: nn.Module) -> bool:
    """Whether a module may be a table of embeddings."""
    is_leaf = next(module.children(), None) is None
    return isinstance(module, nn.Embedding) or (is_leaf and "Embedding" in type(module).__name__)


def has_forward(module: nn.Module) -> bool:
    """Whether a module can be called, unlike a ModuleList."""
    owner = next(cls for cls in type(unwrapped(module)).__mro__ if "forward" in vars(cls))
    return owner is not nn.Module and owner.__name__ != "LightningModule"


def callable_parts(block: nn.Module) -> list[nn.Module]:
    """Return a block itself or, if it is a list that is not called, its parts."""
    if has_forward(block):
        return [block]
    return [part for child in block.children() for part in callable_parts(child)]


def largest_table(root: nn.Module) -> nn.Embedding | None:
    """Return the embedding that has the most rows."""
    tables = [module for module in root.modules() if isinstance(module, nn.Embedding)]
    return max(tables, key=lambda table: table.num_embeddings, default=None)


def vocabulary_projections(root: nn.Module) -> list[nn.Module]:
    """Return the linear layers that give a score for each row of one of the embeddings."""
    largest = largest_table(root)
    if largest is None or largest.num_embeddings == largest.embedding_dim:
        return []
    return [m for m in root.modules() if isinstance(m, nn.Linear) and m.out_features == largest.num_embeddings]


def find_model(root: nn.Module, submodule: str | None = None, decoder: bool = False) -> Model:
    """Find the one model in ``root``, or in its ``submodule``. If there are several or none, it has no blocks."""
    modules = {name: unwrapped(module) for name, module in named_modules(root)}
    if submodule is not None and submodule not in modules:
        children = [name for name in modules if name and "." not in name]
        raise ValueError(f"submodule={submodule!r} is not in {type(root).__name__}, whose children are {children}.")
    metrics = [name for name, module in modules.items() if isinstance(module, Metric)]
    scope = {
        name: module
        for name, module in modules.items()
        if _within(name, submodule or "") and not any(_within(name, metric) for metric in metrics)
    }
    found = _outermost({name: module for name, module in scope.items() if _is_pretrained(module) or _is_peft(module)})
    if len(found) > 1:
        model = _several(root, list(found))
    elif found:
        model = _pretrained_model(root, dict(named_modules(root))[next(iter(found))], decoder)
    elif decoder:
        raise ValueError("decoder=True is for encoder-decoder models of transformers. Name yours with submodule=.")
    else:
        model = _plain_model(root, modules, scope)
    model.scope = set(scope.values())
    return model


def _several(root: nn.Module, names: list[str]) -> Model:
    problem = f"{type(root).__name__} holds several models: {names}. Pick one, as in submodule={names[0]!r}."
    return Model(root, root, problem=problem)


def _plain_model(root: nn.Module, modules: Modules, scope: Modules) -> Model:
    heads = vocabulary_projections(root)
    stacks = _outermost({name: blocks for name, module in scope.items() if (blocks := _stack(module, heads))})
    owners = list(dict.fromkeys(_owner(name, modules) for name in stacks))
    if len(owners) > 1:
        return _several(root, _shortened(list(stacks)))
    blocks = [block for stack in stacks.values() for block in stack] or _lone_blocks(scope, heads)

    # The outermost forward in scope; or, if token ids are embedded outside the scope, the nearest one that does it.
    anchor = next(iter(stacks or scope))
    callers = [name for name, module in modules.items() if _within(anchor, name) and has_forward(module)]
    embedding = [name for name in callers if any(map(is_table, modules[name].modules()))]
    choices = [name for name in embedding or callers if name in scope] or (embedding or callers)[::-1]
    choices = choices or [name for name, module in scope.items() if has_forward(module)] or [""]
    problem = (
        f"No model found in {type(root).__name__}: it has no blocks that states of one vector a position pass "
        "through. Name the modules to measure with layers=, or return the hidden states from forward_fn=."
    )
    beside = [module for name, module in modules.items() if _within(name, choices[0]) and name not in scope]
    is_alone = not any(set(_stack(module, heads)) - set(blocks) for module in beside)
    return Model(root, dict(named_modules(root))[choices[0]], blocks, problem, is_alone=is_alone)


def _may_be_block(module: nn.Module, heads: list[nn.Module]) -> bool:
    module = unwrapped(module)
    has_parts = next(module.children(), None) is not None or isinstance(module, nn.RNNBase)
    linears = [part for part in module.modules() if isinstance(part, nn.Linear)]
    is_head = bool(linears) and linears[-1] in heads
    return has_parts and not is_head and next(module.parameters(), None) is not None


def _kind(module: nn.Module) -> Any:
    module = unwrapped(module)
    return tuple(map(_kind, module.children())) if isinstance(module, CONTAINERS) else type(module)


def _stack(module: nn.Module, heads: list[nn.Module]) -> list[nn.Module]:
    """Return a module's children that form a stack: those of a list, of one kind, or with numbered names."""
    children = {name: child for name, child in module.named_children() if _may_be_block(child, heads)}
    kinds = Counter(map(_kind, children.values()))
    for name, child in list(children.items())[:1]:
        if len(children) > 1 and kinds[_kind(child)] == 1 and any(map(is_table, child.modules())):
            del children[name]  # the embeddings, at the start of a pipeline
    if isinstance(module, nn.ModuleList):
        return list(children.values())
    if isinstance(module, nn.Sequential):  # which may also be a whole model, with a stack as one of its parts
        repeats = max(kinds.values(), default=0) > 1 or len(children) == len(module) > 1
        holds_more = any(_stack(unwrapped(child), heads) for child in children.values()) and max(kinds.values()) == 1
        return list(children.values()) if repeats and not holds_more else []
    stems = {name: re.sub(r"\d+", "", name) for name in children}
    counts = Counter(stems.values())
    return [child for name, child in children.items() if counts[stems[name]] > 1]


def _lone_blocks(scope: Modules, heads: list[nn.Module]) -> list[nn.Module]:
    """Without a stack, the blocks are a list of like single modules, or the parts beside the embedding."""
    whole = next(iter(scope.values()))
    for module in scope.values():
        children = list(module.children())
        alike = len(set(map(type, children))) == 1 and not is_table(children[0])
        is_most = 2 * len(list(module.parameters())) > len(list(whole.parameters()))
        if isinstance(module, CONTAINERS) and alike and is_most:
            return children
    parts = {
        name: module
        for name, module in scope.items()
        if _may_be_block(module, heads) and has_forward(module) and not any(map(is_table, module.modules()))
    }
    parts.pop("", None)
    return list(_outermost(parts).values())[:1]


def _pretrained_model(root: nn.Module, module: nn.Module, decoder: bool) -> Model:
    inner: Any = unwrapped(module)
    pretrained = inner.get_base_model() if _is_peft(inner) else inner
    if not _is_pretrained(pretrained):  # PEFT around a plain model
        plain = find_model(pretrained)
        return Model(root, module, plain.blocks, plain.problem)
    if getattr(pretrained.config, "is_encoder_decoder", False):
        backbone = pretrained.get_decoder() if decoder else pretrained.get_encoder()
    elif decoder:
        raise ValueError(f"decoder=True is for encoder-decoder models, and {type(pretrained).__name__} is not one.")
    else:
        backbone = _innermost_with_embeddings(pretrained)
    problem = (
        f"The layers of {type(pretrained).__name__} do not form one list of blocks with one vector a position. Use "
        "layers=[-1], name modules with layers=, or pick one part with submodule=."
    )
    lists = _outermost({name: m for name, m in backbone.named_modules() if isinstance(m, nn.ModuleList) and len(m)})
    stacks = [stack for stack in lists.values() if next(stack.parameters(), None) is not None]
    stacks.sort(key=lambda stack: len(list(stack.parameters())), reverse=True)
    # Two lists of the same length hold the parts of each layer side by side, or two towers.
    one_list = stacks and all(len(other) != len(stacks[0]) for other in stacks[1:])
    if backbone is pretrained:  # PEFT calls forward() on its model, past any hook
        backbone = inner
    return Model(root, module, list(stacks[0]) if one_list else [], problem, pretrained, unwrapped(backbone), decoder)


def _innermost_with_embeddings(pretrained: Any) -> nn.Module:
    """Return the model without its heads and other towers."""
    try:
        embeddings = pretrained.get_input_embeddings()
    except NotImplementedError:
        return pretrained.base_model
    holders = [m for m in pretrained.modules() if _is_pretrained(m) and any(e is embeddings for e in m.modules())]
    return holders[-1] if holders else pretrained.base_model


def _owner(name: str, modules: Modules) -> str:
    """Return the nearest module around a stack that is no container."""
    while name and isinstance(modules[name], CONTAINERS):
        name = name.rpartition(".")[0]
    return name


def _shortened(names: list[str]) -> list[str]:
    """Shorten each name to the first module that holds no other."""
    shortened = []
    for name in names:
        path = name.split(".")
        prefixes = [".".join(path[: end + 1]) for end in range(len(path))]
        shortened.append(next(p for p in prefixes if sum(_within(other, p) for other in names) == 1))
    return shortened


def _outermost(found: dict[str, Any]) -> dict[str, Any]:
    outermost: dict[str, Any] = {}
    for name, value in found.items():  # a module comes before its parts
        if not any(_within(name, other) for other in outermost):
            outermost[name] = value
    return outermost


def _within(name: str, ancestor: str) -> bool:
    return not ancestor or name == ancestor or name.startswith(ancestor + ".")


# A model of a library that was never imported cannot exist, so neither library is imported to ask.
def _is_pretrained(module: nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ()))


def _is_peft(module: nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get("peft"), "PeftModel", ()))
