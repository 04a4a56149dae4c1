import collections
import dataclasses

import pytest
import torch
import transformers

from lightning_softentropy import analyze
from lightning_softentropy import functional as F
from tests import zoo
from tests.reference import assert_values, plugin_only
from tests.zoo import POINTS, expected, text, tiny

Pair = collections.namedtuple("Pair", "ids mask")


@dataclasses.dataclass
class Fields:
    input_ids: torch.Tensor
    attention_mask: torch.Tensor


def left(ids, mask):
    order = (torch.arange(ids.shape[1]) + mask.sum(1, keepdim=True)) % ids.shape[1]
    return ids.gather(1, order), mask.gather(1, order)


def ignoring(ids, mask):
    return ids.masked_fill(mask == 0, -100)


FORMS = {
    "BatchEncoding": lambda i, m: transformers.BatchEncoding({"input_ids": i, "attention_mask": m}),
    "other keys": lambda i, m: {"tokens": i, "mask": m.bool(), "source": ["web"] * len(i)},
    "dataclass": Fields,
    "tuple": lambda i, m: (i, m),
    "named tuple": Pair,
    "list with targets": lambda i, m: [i, m, ignoring(i, m)],
    "padding flags": lambda i, m: (i, m == 0),
    "anything under the mask": lambda i, m: Fields(torch.where(m == 1, i, torch.randint(60, i.shape)), m),
    "mapping and class": lambda i, m: ({"input_ids": i, "attention_mask": m}, torch.ones(len(i))),
    "bare tensor": lambda i, m: i,
    "int32": lambda i, m: i.int(),
    "left padding": lambda i, m: dict(zip(["input_ids", "attention_mask"], left(i, m), strict=True)),
    "left padding, no mask": lambda i, m: left(i, m)[0],
    "shifted targets": lambda i, m: {"input_ids": i, "attention_mask": m, "labels": ignoring(i, m).roll(-1, 1)},
}


@pytest.mark.parametrize("build", [tiny, zoo.bert])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_values(form, build):
    if form == "shifted targets" and build is zoo.bert:
        build = lambda: tiny("bert", transformers.AutoModel)  # noqa: E731
    model, batch = build(), text()
    halves = [FORMS[form](*(value[rows] for value in batch.values())) for rows in (slice(9), slice(9, None))]
    assert_values(analyze(model, halves).summary, analyze(model, [batch]).summary)


def test_pad_equal_to_eos():
    model, (ids, mask) = tiny(pad_token_id=None), text().values()
    padded = ids.masked_fill(mask == 0, 2)
    wanted = analyze(model, [(ids, mask)])
    assert_values(analyze(model, [padded], pad_token_id=2).summary, wanted.summary)
    assert analyze(model, [padded]).num_positions == ids.numel()  # nothing names it as padding
    closed = torch.arange(16) <= mask.sum(1, keepdim=True)  # the first EOS is text, as the mask says
    report = analyze(model, [{"input_ids": padded, "attention_mask": closed}])
    assert report.num_positions == closed.sum() > wanted.num_positions


def test_padding_of_a_plain_model():
    model, (ids, mask) = zoo.NanoGPT(), text().values()
    assert analyze(model, [ids], pad_token_id=0).num_positions == mask.sum()
    assert analyze(model, [{"input_ids": ids, "attention_mask": mask}]).num_positions == mask.sum()
    assert analyze(model, [ids]).num_positions == analyze(tiny(pad_token_id=None), [ids]).num_positions == ids.numel()


def test_other_masks_are_not_padding():
    ids = text(padded=False)["input_ids"]
    answer = (torch.arange(16) > 7).long().expand(24, 16)
    for batch in [{"input_ids": ids, "loss_mask": answer}, {"input_ids": ids, "loss_mask": 1 - answer}]:
        assert analyze(tiny(), [batch]).num_positions == ids.numel()
    assert analyze(zoo.NanoGPT(), [(ids, 1 - answer)]).num_positions == ids.numel()


def test_a_field_that_may_be_an_input_is_placed_or_named():
    model, (ids, mask) = zoo.bert(), text().values()
    segments = mask * (torch.arange(16) > 3)
    wanted = analyze(model, [{"input_ids": ids, "attention_mask": mask, "token_type_ids": segments}]).summary
    for batch in [(ids, mask, segments), {"input_ids": ids, "input_mask": mask, "segment_ids": segments}]:
        assert analyze(model, [batch]).summary == wanted != analyze(model, [(ids, mask)]).summary
    for batch, field in [
        ((ids, segments, mask), "1"),
        ({"input_ids": ids, "sentence_ids": segments}, "'sentence_ids'"),
    ]:
        with pytest.raises(ValueError, match=f"field {field} looks like an input.*token_type_ids"):
            analyze(model, [batch])


def test_packing_arguments_reach_the_model_and_part_documents():
    model, ids, seen = tiny("llama"), text(1, padded=False)["input_ids"], set()
    model.model.layers[0].register_forward_pre_hook(lambda _, args, kwargs: seen.update(kwargs), with_kwargs=True)
    documents = (torch.arange(16) > 7).int()[None]
    for packing in [{"seq_idx": documents}, {"cu_seq_lens_q": torch.tensor([0, 8, 16])}]:
        report = analyze(model, [{"input_ids": ids, **packing}], labels=["bigram"], points=POINTS, layers=[0])
        labels = F.ngram_labels(ids, documents + 1, names=["bigram"])
        assert_values(report.summary, expected([model.get_input_embeddings()(ids)], ids, None, labels)[0])
        assert set(packing) <= seen


def test_one_tuple_is_one_batch():
    model, (ids, mask) = tiny(), text().values()
    assert analyze(model, [ids, mask]).summary == analyze(model, [(ids, mask)]).summary
    assert analyze(model, [ids, ids]).num_positions == 2 * mask.sum()
    ids = text(padded=False)["input_ids"]
    assert analyze(model, (ids[:, :-1], ids[:, 1:])).num_positions == 24 * 15


def test_forward_fn_may_use_attributes_and_drop_the_last_token():
    model, ids = zoo.NanoGPT(), text(padded=False)["input_ids"]
    batch = transformers.BatchEncoding({"input_ids": ids})
    report = analyze(model, [batch], forward_fn=lambda m, b: m(b.input_ids[:, :-1]))
    assert_values(report.summary, analyze(model, [ids[:, :-1]]).summary)


@pytest.mark.parametrize("closed", [False, True])
def test_packed_documents(closed):
    model, (ids, mask) = tiny("llama", pad_token_id=None), text().values()
    ids = ids.scatter(1, mask.sum(1, keepdim=True) - 1, 2) if closed else ids  # with EOS
    packed = {"input_ids": ids[mask == 1][None], "position_ids": (mask.cumsum(1) - 1)[mask == 1][None]}
    assert_values(analyze(model, [packed]).summary, analyze(model, [(ids, mask)]).summary)


@pytest.mark.parametrize("kind", ["masked LM", "backbone", "plain"])
def test_masked_batches_are_measured_unmasked(kind):
    model = {"masked LM": zoo.bert, "backbone": lambda: tiny("bert", transformers.AutoModel)}.get(kind, zoo.NanoGPT)()
    batch = text()
    masked = zoo.mask_randomly(batch)
    kept = masked["input_ids"].clone()
    assert analyze(model, [masked]).summary == analyze(model, [batch]).summary
    assert torch.equal(masked["input_ids"], kept)
    masked["mlm_labels"] = masked.pop("labels").clamp(min=0)
    assert analyze(model, [masked]).summary == analyze(model, [batch]).summary


def test_tags_under_the_key_labels_are_not_text():
    model, batch = tiny("bert", transformers.AutoModelForTokenClassification), text()
    tags = ignoring(batch["input_ids"] % 5, batch["attention_mask"])
    report = analyze(
        model, [{**batch, "labels": tags}], labels=["token", {"pos": "labels"}], points=POINTS, layers=[-1]
    )
    labels = F.ngram_labels(*batch.values(), names=["token"]) | {"pos": tags}
    states = [model.eval().bert(**batch).last_hidden_state]
    assert_values(report.summary, expected(states, None, batch["attention_mask"], labels)[0])


def test_labels_of_sequences_by_key_or_function():
    model, batch = tiny(), text()
    classes = torch.arange(24) % 3
    batch["language"] = [["de", "en", "fr"][index] for index in classes]
    labels = ["language", {"number": lambda b: classes, "spread": lambda b: classes[:, None].expand(24, 16)}]
    report = analyze(model, [batch], labels=labels)
    for key in ("disentanglement", "plugin/regularity"):
        assert report.summary[f"{key}/language"] == report.summary[f"{key}/number"]
    assert_values(
        {k.replace("number", "spread"): v for k, v in report.summary.items() if "number" in k},
        {k: v for k, v in plugin_only(report.summary).items() if "spread" in k},
    )
    assert set(report.label_variation("language")["label"]) == {"de", "en", "fr"}


def test_random_labels_of_sequences_show_no_structure():
    # Each sequence has a topic of its own, which a shuffle of single positions would credit to any label.
    ids = torch.randint(3, 60, (256, 32))
    z = torch.randn(256, 1, 32) + 0.2 * torch.randn(256, 32, 32)
    classes = torch.randint(40, (256,))
    labels = {"class": 1, "as positions": lambda b: b[1][:, None].expand(-1, 32)}
    summary = analyze(tiny(), [(ids, classes, z)], labels=labels, forward_fn=lambda _, b: [b[2]]).summary
    assert abs(summary["disentanglement/class"]) < 0.02 < 0.06 < summary["disentanglement/as positions"]


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "probe is empty"),
        ([{"input_ids": torch.ones(2, 5, dtype=torch.long), "attention_mask": torch.zeros(2, 5)}], "probe is empty"),
        ([{"text": ["some words"]}], "No input found.*tokenised"),
        ([torch.arange(5)], r"shape \(batch, seq\)"),
        ("corpus.txt", "iterable of batches"),
    ],
)
def test_bad_batches(batches, message):
    with pytest.raises((ValueError, TypeError), match=message):
        analyze(tiny(), batches)
