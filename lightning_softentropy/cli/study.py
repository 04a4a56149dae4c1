"""The work of ``softentropy analyze``: measure each model that has no saved result, then write tables and figures."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import transformers
import typer
from lightning.fabric import Fabric
from lightning.fabric.utilities.exceptions import MisconfigurationException

from ..analysis.analyze import analyze
from .console import UserError, first_line, is_first_process, note, report_error, show_code
from .io.batching import Batches, for_decoder, make_batches, narrowed
from .io.corpus import Corpus
from .io.models import context_length, find_models, load_model, load_tokenizer
from .io.results import Result, ResultFolder, extreme_labels, note_definition, of_newest_definition
from .io.sources import Source
from .presenting import FIGURES, draw_figures, show_summary


@dataclass(frozen=True)
class StudyOptions:
    """Every option that can change a value, under its name on the command line. Results are reused only if equal."""

    text_sha256: str
    num_tokens: int | None
    max_length: int
    tokenizer: str | None
    dtype: str
    labels: str
    context: str
    num_points: int
    scale: str | None
    subspace_dim: int
    num_draws: int
    min_count: int
    geometry: bool
    decoder: bool
    memory_budget: int
    seed: int


@dataclass
class Study:
    corpus: Corpus
    settings: StudyOptions
    batch_tokens: int
    allow_pickle: bool
    trust_remote_code: bool

    def run(self, names: Sequence[str], *, data: str, out: Path, accelerator: str, devices: int, figures: bool) -> None:
        """A model that cannot be loaded is reported and passed over, and the exit status is then 1."""
        transformers.logging.set_verbosity_error()  # else it lists the head's weights, which are left out on purpose
        transformers.logging.disable_progress_bar()
        folder = ResultFolder(out, asdict(self.settings), data)
        if figures:
            folder.files.check(FIGURES)
        fabric = _launch(accelerator, devices)
        failures: list[UserError] = []

        def fail(error: UserError) -> None:
            if is_first_process():
                report_error(str(error))
            if error.code and not any(earlier.code for earlier in failures):  # once is enough for a run's checkpoints
                show_code(error.code)
            failures.append(error)

        sources: dict[str, Source] = {}
        for name in names:
            try:
                sources |= {source.name: source for source in find_models(name, allow_pickle=self.allow_pickle)}
            except UserError as error:
                fail(error)

        # Saved results are gathered first, so that the tables of an interrupted rerun lose none of them.
        saved = {name: folder.load(name) for name in sources}
        done = {
            name: result
            if result and result.fingerprint == sources[name].fingerprint(self.settings.tokenizer)
            else None
            for name, result in saved.items()
        }
        folder.check_can_save(name for name in sources if not done[name])
        fabric.barrier()  # no process may see a result that the first saves later
        for number, (name, source) in enumerate(sources.items(), start=1):
            heading = f"[{number}/{len(sources)}] {name}"
            if done[name]:
                note(f"{heading}: already measured")
                continue
            note(f"{heading}: its files have changed, so it is measured again" if saved[name] else heading)
            try:
                done[name] = result = self._measure(source, fabric)
            except UserError as error:
                fail(error)
                continue
            if fabric.is_global_zero:
                folder.save(result)
                folder.write_tables(list(filter(None, done.values())))
        results = list(filter(None, done.values()))

        # Fabric kills the first process when another one fails, so only the first reports failure.
        if not fabric.is_global_zero:
            return
        if results:
            folder.write_tables(results)
            show_summary(of_newest_definition(results))
            note_definition(out)
            if figures:
                draw_figures(of_newest_definition(results), folder.files)
            if others := folder.num_saved() - len(results):
                note(f"{others} earlier result(s) in {out / 'models'} are not in the tables. Name them to add them.")
            beside = "the other tables and the figures" if figures else "the other tables"
            note(f"Wrote {out / 'summary.csv'}, with {beside} beside it.")
        if failures:
            raise typer.Exit(1)

    def _measure(self, source: Source, fabric: Fabric) -> Result:
        settings, fingerprint = self.settings, source.fingerprint(self.settings.tokenizer)
        model = load_model(
            source, dtype=settings.dtype, allow_pickle=self.allow_pickle, trust_remote_code=self.trust_remote_code
        )
        tokenizer = load_tokenizer(source, settings.tokenizer, trust_remote_code=self.trust_remote_code)
        config = model.config.get_text_config()
        max_length = min(settings.max_length, context_length(model, tokenizer))
        if max_length < settings.max_length:
            note(f"  Sequences are cut at this model's context, {max_length} tokens.")
        batches = make_batches(
            self.corpus,
            tokenizer,
            max_length=max_length,
            batch_tokens=self.batch_tokens,
            num_tokens=settings.num_tokens,
        )
        self._check_fit(source, config, batches)
        if len(batches.ids) < (settings.num_tokens or 0):
            note(f"  The text that was read has only {len(batches.ids):,} tokens.")
        stream: Iterator[dict[str, Any]] = map(narrowed, batches)
        if settings.decoder:
            if not model.config.is_encoder_decoder or getattr(model.config, "decoder_start_token_id", None) is None:
                raise UserError(f"--decoder needs an encoder-decoder model with a start token, unlike {source.name}.")
            stream = map(partial(for_decoder, start_id=model.config.decoder_start_token_id), stream)
        scale: Any = settings.scale if settings.scale in (None, "calibrated") else float(str(settings.scale))
        try:
            report = analyze(
                model.to(fabric.device),
                stream,
                labels=settings.labels.split(","),
                fabric=fabric if fabric.world_size > 1 else None,
                progress=fabric.is_global_zero,
                context="left" if settings.context == "left" else "right",
                num_draws=settings.num_draws,
                min_count=settings.min_count,
                geometry=settings.geometry,
                memory_budget=settings.memory_budget * 10**6,
                decoder=settings.decoder,
                num_points=settings.num_points,
                scale=scale,
                subspace_dim=settings.subspace_dim or None,
                seed=settings.seed,
            )
        except ValueError as error:
            raise UserError(f"{source.name}: {error}") from None
        except (RuntimeError, IndexError) as error:
            raise UserError(
                f"{source.name} failed on a batch (try a lower --max-length or --batch-tokens): {first_line(error)}"
            ) from None
        return Result(
            model=source.name,
            fingerprint=fingerprint,
            family=config.model_type,
            run=source.run,
            step=source.step,
            parameters=model.num_parameters(),
            depth=len(report.layers) - 1,
            width=config.hidden_size,
            max_length=max_length,
            report=replace(report, label_values={}),  # a value for every label would be most of the file
            extreme_labels=extreme_labels(report, tokenizer, self.corpus.tag_names),
        )

    def _check_fit(self, source: Source, config: Any, batches: Batches) -> None:
        subspace_dim = self.settings.subspace_dim
        if subspace_dim and config.hidden_size % subspace_dim:
            raise UserError(
                f"{source.name} is {config.hidden_size} wide, which --subspace-dim {subspace_dim} does not divide. "
                "Give a divisor, or 0 for no subspace view."
            )
        largest = int(batches.ids.max())
        if largest >= getattr(config, "vocab_size", largest + 1):
            raise UserError(
                f"{source.name} has {config.vocab_size} tokens, and the tokenizer gives id {largest}. "
                "Name the model's own tokenizer with --tokenizer."
            )


def _launch(accelerator: str, devices: int) -> Fabric:
    """With several devices, Fabric starts this command again in each further process."""
    try:
        fabric = Fabric(accelerator=accelerator, devices=devices)
    except (ValueError, RuntimeError, MisconfigurationException) as error:
        raise UserError(f"Cannot use --accelerator {accelerator} --devices {devices}: {first_line(error)}") from None
    if devices > 1:
        fabric.launch()
    return fabric
