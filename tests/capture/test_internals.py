"""Each private name of torch, Lightning and transformers that the package relies on."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import lightning as L
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp._common_utils import FSDP_WRAPPED_MODULE
from torch.distributed.tensor import DTensor
from torch.nn.attention import flex_attention
from torch.utils.tensorboard import SummaryWriter, summary

import lightning_softentropy
from lightning_softentropy.capture import internals
from lightning_softentropy.capture.models import unwrapped
from tests.versions import needs_weight_averaging
from tests.zoo import LM, events, loader, trainer

PACKAGE = Path(lightning_softentropy.__file__).parent
LAYERS = ["functional", "metrics", "losses", "capture", "analysis", "tracking", "reporting", "callbacks", "cli"]


def test_wrappers():
    linear = nn.Linear(2, 2)
    fabric = L.Fabric(accelerator="cpu")
    wrapped = fabric.setup(linear)
    assert unwrapped(torch.compile(checkpoint_wrapper(linear))) is unwrapped(wrapped) is linear
    assert internals.fabric_parts(wrapped) == (linear, fabric.strategy) and FSDP_WRAPPED_MODULE in internals.WRAPPED
    assert vars(linear)[internals.PARAMETERS]["weight"] is linear.weight


def test_writes_and_storage():
    tensor, written = torch.zeros(3), []
    with internals.WriteWatcher(written.append):
        tensor.data += 1
        tensor * 2
        with internals.unwatched():
            tensor += 1
    assert [internals.storage_of(t).data_ptr() for t in written] == [tensor.data_ptr()]
    assert internals.storage_of(tensor.to_sparse()) is None and hasattr(DTensor, "_local_tensor")


def test_a_write_that_autograd_does_not_learn_of():
    root = torch.tensor(4.0, requires_grad=True).sqrt()
    with internals.keeping_version(root):
        root.add_(0)
    root.backward()


def test_flex_attention():
    with internals.replacing_flex_attention(lambda operator: [operator]):
        assert flex_attention.flex_attention_hop == [torch.ops.higher_order.flex_attention]


def test_loaders():
    data = loader(num_workers=1, persistent_workers=True)
    first = iter(data)
    internals.forget_workers(data)
    assert iter(data) is not first
    assert [internals.combines_batches(CombinedLoader([data], mode)) for mode in ("min_size", "sequential")] == [1, 0]


def test_the_trainers_loaders_and_hooks():
    class Module(LM):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return dataloader_idx if batch is None else batch

        def on_train_end(self):
            assert internals.training_loaders(self.trainer).flattened == [train]
            assert internals.validation_loaders(self.trainer).flattened == [validation]
            assert internals.validation_source(self.trainer).dataloader() is validation
            assert internals.before_batch_transfer(self, None, 3) == 3

    train, validation = loader(), loader()
    trainer().fit(Module(), train, validation)


@needs_weight_averaging
def test_averaged_weights():
    averaging, module = L.pytorch.callbacks.EMAWeightAveraging(), LM()
    trainer(averaging).fit(module, loader())
    assert internals.swap_averaged_weights(averaging, module)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (ModelCheckpoint, internals.CHECKPOINT_READS),
        (EarlyStopping, internals.EARLY_STOPPING_READS),
        (transformers.Trainer, "_prepare_inputs"),
    ],
)
def test_methods(owner, name):
    assert callable(getattr(owner, name))


def imports(path):
    """Yield the package's modules that a file imports, at its top or inside a function."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            files = [base.with_suffix(".py"), *(base / f"{name.name}.py" for name in node.names)]
            yield from filter(Path.is_file, files)


def test_imports_run_one_way():
    graph = {
        path: set(imports(path)) for path in PACKAGE.rglob("*.py") if path.parent != PACKAGE or "__" not in path.name
    }
    TopologicalSorter(graph).prepare()
    for path, imported in graph.items():
        place, *others = (LAYERS.index(p.relative_to(PACKAGE).parts[0].removesuffix(".py")) for p in (path, *imported))
        assert max(others, default=0) <= place, path


def test_no_other_file_uses_a_private_name_of_a_trainer_or_of_torch():
    private = re.compile(r"\b(torch|trainer|module|callback|loader|tensor)(\.\w+)*\._[a-z]")
    assert [path.name for path in PACKAGE.rglob("*.py") if private.search(path.read_text())] == ["internals.py"]


def test_summaries_and_the_store():
    with SummaryWriter("run") as writer:
        internals.write_summary(writer, summary.scalar("tag", 2.0), 3)
    assert [(event.step, event.value) for event in events("run").Scalars("tag")] == [(3, 2.0)]
    with pytest.raises(ValueError, match="process group"):
        internals.shared_store()
