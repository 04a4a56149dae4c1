import os

import pytest
import torch
from hypothesis import settings

os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
# By default the Trainer of transformers 4 reports to every tracker that is installed.
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
settings.register_profile("quick", max_examples=25, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seeded_and_elsewhere(tmp_path, monkeypatch):
    """Each test starts from one seed, in a folder of its own, and leaves the environment as it was."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    environment = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(environment)
