import argparse
import json
from pathlib import Path

import pytest
import torch
from transformers import BertConfig, BertForMaskedLM, Trainer, TrainingArguments

from lightning_softentropy.cli.console import UserError
from lightning_softentropy.cli.io.models import find_models, load_model, load_tokenizer


def save_checkpoint(path, model, step=0, **extra):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    weights = {f"model.{key}": value for key, value in model.state_dict().items()}
    hyper_parameters = {"config": model.config.to_dict(), **extra}
    torch.save({"state_dict": weights, "global_step": step, "hyper_parameters": hyper_parameters}, path)


def load(name, **options):
    [source] = find_models(name, allow_pickle=options.get("allow_pickle", False))
    return load_model(source, **options)


def assert_same_states(loaded, original):
    ids = torch.arange(12)[None]
    torch.testing.assert_close(loaded(ids).last_hidden_state, original.base_model(ids).last_hidden_state)


def test_a_lightning_run_gives_its_checkpoints_in_step_order(make_gpt, make_tokenizer):
    models = {step: make_gpt(seed=step) for step in (100, 20)}
    for step, model in models.items():
        save_checkpoint(f"run/version_0/checkpoints/step={step}.ckpt", model, step)
    save_checkpoint("run/version_0/checkpoints/last.ckpt", models[100], 100)
    make_tokenizer().save_pretrained("run/version_0/tokenizer")

    sources = find_models("run")
    assert [Path(source.name).name for source in sources] == ["step=20.ckpt", "step=100.ckpt"]
    for source in sources:
        assert_same_states(load_model(source), models[source.step])
        assert load_tokenizer(source).get_vocab() == make_tokenizer().get_vocab()


def test_different_weights_at_one_step_are_all_kept(make_gpt):
    names = ["last.ckpt", "seed0.ckpt", "seed1.ckpt"]
    for seed, name in enumerate(names):
        save_checkpoint(f"seeds/{name}", make_gpt(seed=seed), 20)
    assert [Path(source.name).name for source in find_models("seeds")] == names


def test_checkpoint_folders_are_found_at_any_depth(save_gpt):
    names = ["runs/a/checkpoint-5", "runs/a/checkpoint-10", "runs/b/checkpoint-5"]
    for name in names:
        save_gpt(name)
    assert [source.name for source in find_models("runs")] == names


@pytest.mark.parametrize(("seed", "step"), [(5, 5), (10, 10), (11, None)])
def test_a_trainers_folder_gives_its_checkpoints_and_then_its_final_model(save_gpt, seed, step):
    for number in (10, 5):
        save_gpt(f"runs/a/checkpoint-{number}", seed=number)
    final = save_gpt("runs/a", seed=seed)
    for name in ("runs/a", "runs"):
        sources = find_models(name)
        found = [(source.name, source.step) for source in sources]
        assert found == [("runs/a/checkpoint-5", 5), ("runs/a/checkpoint-10", 10), ("runs/a", step)]
    assert_same_states(load_model(sources[-1]), final)


def test_a_folder_that_a_real_trainer_wrote(make_gpt, make_tokenizer):
    options = {"max_steps": 4, "save_steps": 2, "use_cpu": True, "report_to": [], "disable_tqdm": True}
    rows = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 16
    trainer = Trainer(
        make_gpt(), TrainingArguments("run", **options), train_dataset=rows, processing_class=make_tokenizer()
    )
    trainer.train()
    trainer.save_model()
    sources = find_models("run")
    assert [(source.name, source.step) for source in sources] == [
        ("run/checkpoint-2", 2),
        ("run/checkpoint-4", 4),
        ("run", 4),
    ]
    assert_same_states(load_model(sources[-1]), trainer.model.eval())


def test_a_config_without_weights_is_no_final_model(save_gpt, make_gpt):
    save_gpt("run/checkpoint-5")
    save_gpt("run/final")
    make_gpt().config.save_pretrained("run")
    assert [source.name for source in find_models("run")] == ["run/checkpoint-5", "run/final"]
    Path("run/config.json").write_text('{"lr": 0.1}')
    assert len(find_models("run")) == 2


def test_a_checkpoint_in_torchs_old_format_loads(make_gpt):
    save_checkpoint("a.ckpt", model := make_gpt())
    torch.save(torch.load("a.ckpt"), "old.ckpt", _use_new_zipfile_serialization=False)
    assert_same_states(load("old.ckpt"), model)


def test_a_run_with_one_checkpoint_keeps_the_name_as_typed():
    size = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    bert = BertForMaskedLM(BertConfig(vocab_size=16, **size)).eval()
    save_checkpoint("run/checkpoints/last.ckpt", bert)
    assert [source.name for source in find_models("run/")] == ["run/"]
    assert_same_states(load("run/"), bert)


def test_hub_revisions_load_their_own_weights(save_gpt):
    repository = Path("hub/models--lab--tiny")
    (repository / "refs").mkdir(parents=True)
    models = {}
    for seed, revision in enumerate(["main", "step512"]):
        models[revision] = save_gpt(repository / "snapshots" / (str(seed) * 40), seed=seed)
        (repository / "refs" / revision).write_text(str(seed) * 40)

    assert_same_states(load("lab/tiny"), models["main"])
    assert_same_states(load("lab/tiny@step512"), models["step512"])
    [source] = find_models("lab/tiny@step512")
    assert (source.step, len(load_tokenizer(source))) == (512, 16)
    with pytest.raises(UserError, match="lab/tiny@step7"):
        load("lab/tiny@step7")


def test_pickled_objects_load_only_when_asked(make_gpt):
    model = make_gpt()
    save_checkpoint("a.ckpt", model, args=argparse.Namespace(lr=1))
    with pytest.raises(UserError, match="--allow-pickle"):
        load("a.ckpt")
    assert_same_states(load("a.ckpt", allow_pickle=True), model)


def test_bin_weights_load_if_they_hold_only_tensors(make_gpt):
    model = make_gpt()
    model.config.save_pretrained("old")
    torch.save(model.state_dict(), "old/pytorch_model.bin")
    assert_same_states(load("old"), model)

    torch.save({**model.state_dict(), "args": argparse.Namespace()}, "old/pytorch_model.bin")
    with pytest.raises(UserError, match="--allow-pickle"):
        load("old")


def test_a_models_own_code_is_not_run(save_gpt):
    save_gpt("custom")
    classes = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    Path("custom/config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))
    Path("custom/own.py").write_text("open('ran', 'w').close()")
    with pytest.raises(UserError, match="--trust-remote-code"):
        load("custom")
    assert not Path("ran").exists()


def test_missing_weights_are_never_filled_at_random(save_gpt, make_gpt):
    save_gpt("a")
    make_gpt(depth=2).config.save_pretrained("a")
    with pytest.raises(UserError, match=r"lacks \d+ weights"):
        load("a")


def test_a_model_does_not_borrow_a_neighbours_tokenizer(make_gpt, make_tokenizer):
    make_gpt().save_pretrained("a")
    make_tokenizer().save_pretrained("tokenizer")
    [source] = find_models("a")
    with pytest.raises(UserError, match="--tokenizer"):
        load_tokenizer(source)
    assert len(load_tokenizer(source, "tokenizer")) == 16


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("empty", "holds no model"),
        ("cut.ckpt", "is damaged, or is no checkpoint"),
        ("bare.ckpt", "no transformers config"),
        ("pointer.ckpt", "no checkpoint.*version https://git-lfs"),
        ("gpt/model.safetensors", "Give its folder, gpt"),
        ("empty@step1", "only Hub models have revisions"),
    ],
)
def test_what_is_no_model_is_named(save_gpt, name, message):
    save_gpt("gpt")
    Path("pointer.ckpt").write_text("version https://git-lfs.github.com/spec/v1")
    Path("empty").mkdir()
    torch.save({"state_dict": {}}, "bare.ckpt")
    Path("cut.ckpt").write_bytes(Path("bare.ckpt").read_bytes()[:100])
    with pytest.raises(UserError, match=message):
        find_models(name)
