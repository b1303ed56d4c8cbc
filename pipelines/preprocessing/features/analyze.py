"""The Beam transform that finds every field's features."""

import dataclasses
import logging
import uuid
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from apache_beam.pvalue import AsSingleton

from ffm_model.config.errors import FfmError
from ffm_model.config.features import Features, FieldFeatures
from ffm_model.config.fields import Calendar, Categorical, Cross, Field, Numeric, has_vocabulary
from ffm_model.config.limits import MAX_FEATURES, MAX_TOKEN_BYTES, MAX_TOKENS
from ffm_model.config.schema import Schema
from ffm_model.decoding.block import Block
from ffm_model.storage import files
from pipelines.preprocessing.features.counting import (
    CountTokens,
    CountTokensFn,
    SpillableSketch,
    StoredCandidates,
)
from pipelines.preprocessing.features.measure import fit_field, sample_columns
from pipelines.preprocessing.features.vocabulary import Candidates, Sketch, choose_tokens
from pipelines.runtime.beam_internals import disable_size_sampling
from pipelines.runtime.elements import CollectToList, DistributeItems
from pipelines.runtime.scratch import Scratch, save_batch

_log = logging.getLogger(__name__)


class BlockDataset(Protocol):
    """The rows to analyze, as references to stored blocks, which each pass reads again."""

    @property
    def parts(self) -> Sequence[Any]:
        """The references, each of which can be loaded by any worker."""

    @property
    def training_row_count(self) -> int:
        """The number of rows from which the sample for bins is drawn."""

    def load_block(self, part: Any) -> Block:
        """Reads one of `parts`. Rows that are marked IS_HELD_OUT only add tokens."""


class Analyze(beam.PTransform):
    """Computes vocabularies, bins and scales, and writes them to `path`.

    The input is one BlockDataset, and the output is one list of the fields' sizes.

    Args:
        frozen_path: The path of earlier features. Their bins and scales are kept and vocabularies
            only grow, so that every feature keeps its index within its field.
    """

    def __init__(
        self, scratch: Scratch, schema: Schema, path: str, frozen_path: str | None = None
    ) -> None:
        super().__init__()
        self._scratch = scratch
        self._schema = schema
        self._path = path
        self._frozen_path = frozen_path

    def expand(self, dataset: beam.PCollection) -> beam.PCollection:
        fields = self._schema.fields
        counted_names = [name for name, field in fields.items() if has_vocabulary(field)]
        cross_names = [name for name in counted_names if isinstance(fields[name], Cross)]
        base_names = [name for name in counted_names if name not in cross_names]
        base_path = self._scratch.get_path() if cross_names else self._path

        blocks = self._load_blocks("Count", dataset)
        fitted = self._fit_numeric_fields(dataset, blocks)
        count_fn = CountTokensFn(self._scratch, self._schema, base_names, self._frozen_path)
        sizes = self._add_vocabularies("", dataset, blocks, count_fn, fitted, base_path)
        if not cross_names:
            return sizes

        # A cross combines features, so it is counted once its parts have theirs.
        is_ready = sizes | "PartsDone" >> beam.Map(bool)
        blocks = self._load_blocks("CountCrosses", dataset, only_if=is_ready)
        count_fn = CountTokensFn(self._scratch, self._schema, cross_names, base_path)
        return self._add_vocabularies("Crosses", dataset, blocks, count_fn, [], self._path)

    def _load_blocks(
        self, label: str, dataset: beam.PCollection, only_if: beam.PCollection | None = None
    ) -> beam.PCollection:
        """Starts a pass over the blocks, which is empty if the singleton `only_if` is false.

        Each pass distributes the parts again. Passes that shared that step would be fused, and a
        runner would then hold every row for the pass that has to wait.
        """
        list_parts = beam.Map(
            lambda data, is_needed: data.parts if is_needed else [],
            True if only_if is None else AsSingleton(only_if),
        )
        load = self._scratch.map(lambda part, data: data.load_block(part), AsSingleton(dataset))
        return disable_size_sampling(
            dataset
            | f"PartsTo{label}" >> list_parts
            | f"SpreadTo{label}" >> DistributeItems()
            | f"LoadTo{label}" >> load
        )

    def _fit_numeric_fields(
        self, dataset: beam.PCollection, blocks: beam.PCollection
    ) -> list[beam.PCollection]:
        """Returns a PCollection of (name, FieldFeatures), or none if no field needs fitting."""
        names = [name for name, field in self._schema.fields.items() if _needs_sample(field)]
        if self._frozen_path or not names:
            return []
        row_count = dataset | "CountRows" >> beam.Map(lambda data: data.training_row_count)
        sample = self._scratch.flat_map(sample_columns, self._schema, names, AsSingleton(row_count))
        samples = blocks | "SampleRows" >> sample | "GatherSamples" >> beam.GroupByKey()
        return [samples | "FitBins" >> self._scratch.map(fit_field, self._schema)]

    def _add_vocabularies(
        self,
        label: str,
        dataset: beam.PCollection,
        blocks: beam.PCollection,
        count_fn: CountTokensFn,
        fitted: list[beam.PCollection],
        path: str,
    ) -> beam.PCollection:
        """Adds the fields of `count_fn`, and those `fitted`, to its features. Writes to `path`."""
        scratch = self._scratch
        schema = self._schema
        draft_path = scratch.get_path()
        make_draft = scratch.map(_make_draft, schema, draft_path, count_fn.features_path, path)
        draft = (
            [blocks | f"Count{label}" >> CountTokens(count_fn), *fitted]
            | f"Join{label}" >> beam.Flatten()
            | f"Collect{label}" >> CollectToList()
            | f"Draft{label}" >> make_draft
        )
        candidates = draft | f"Candidates{label}" >> beam.Map(lambda result: result.candidates)
        second_pass = self._load_blocks(f"Recount{label}", dataset, only_if=candidates)
        recounts = second_pass | f"Recount{label}" >> CountTokens(count_fn, candidates)
        finish = scratch.map(_finish_draft, beam.pvalue.AsIter(recounts), schema, draft_path, path)
        return draft | f"Finish{label}" >> finish


class _Draft(NamedTuple):
    """The first pass's result. Fields with `candidates` get their tokens from a second pass."""

    sizes: list[int]
    candidates: dict[str, StoredCandidates]


def _needs_sample(field: Field) -> bool:
    if isinstance(field, Numeric):
        return field.encoding != "token" and (field.training_only or not field.edges)
    return isinstance(field, Categorical) and field.weighted


def _make_default_features(schema: Schema) -> dict[str, FieldFeatures]:
    return {
        name: FieldFeatures(edges=getattr(field, "edges", None) or ())
        for name, field in schema.fields.items()
    }


def _make_draft(
    results: list[tuple[str, SpillableSketch | FieldFeatures]],
    schema: Schema,
    draft_path: str,
    base_path: str | None,
    path: str,
) -> _Draft:
    """Adds `results` to the features at `base_path`. They go to `path` unless a recount is due."""
    fields = _make_default_features(schema)
    if base_path:
        fields = Features.from_parquet(schema, files.read(base_path)).fields
    fields |= {name: result for name, result in results if isinstance(result, FieldFeatures)}
    stored_candidates = {}
    pending_sizes = {}
    for name, result in results:
        if not isinstance(result, SpillableSketch):
            continue
        sketch = result.load()
        counts = sketch.merge()
        field = schema.fields[name]
        assert not isinstance(field, Calendar)
        known = fields[name].tokens
        max_count = field.max_size - len(known)
        if sketch.is_hashed:
            candidates = sketch.find_candidates(field.min_count, max_count, known)
            lengths = np.sort(candidates.min_lengths)[:max_count]
            pending_sizes[name] = len(lengths), int(lengths.sum())
            stored_candidates[name] = _save_candidates(candidates, draft_path)
            _log_if_sampled(name, field.min_count, sketch, candidates)
        else:
            is_new = ~np.asarray(pc.is_in(counts.tokens, known.cast(counts.tokens.type)))
            tokens = choose_tokens(counts.filter(is_new), field.min_count, max_count)
            fields[name] = _add_tokens(name, field.max_size, fields[name], tokens)
    _check_size(fields, pending_sizes)
    sizes = _save_features(Features(schema, fields), draft_path if stored_candidates else path)
    return _Draft(sizes, stored_candidates)


def _save_candidates(candidates: Candidates, prefix: str) -> StoredCandidates:
    path = save_batch(f"{prefix}-{uuid.uuid4().hex}", pa.record_batch({"keys": candidates.keys}))
    return StoredCandidates(path, candidates.sampled_below, candidates.guaranteed_above)


def _log_if_sampled(name: str, min_count: int, sketch: Sketch, candidates: Candidates) -> None:
    if sketch.error and candidates.guaranteed_above >= min_count:
        _log.info(
            "Field %r has over %s distinct tokens, so it keeps only a sample of those that "
            "occur %s times or fewer. Raise its max_size to count more, or use hash_buckets.",
            name,
            f"{2 * sketch.capacity:,}",
            f"{candidates.guaranteed_above:,}",
        )


def _finish_draft(
    draft: _Draft,
    recounts: Iterable[tuple[str, SpillableSketch]],
    schema: Schema,
    draft_path: str,
    path: str,
) -> list[int]:
    if not draft.candidates:
        return draft.sizes
    fields = Features.from_parquet(schema, files.read(draft_path)).fields
    for name, recount in recounts:
        field = schema.fields[name]
        candidates = draft.candidates[name].load()
        assert not isinstance(field, Calendar)
        max_count = field.max_size - len(fields[name].tokens)
        tokens = candidates.choose(recount.load().merge(), field.min_count, max_count)
        fields[name] = _add_tokens(name, field.max_size, fields[name], tokens)
    _check_size(fields, {})
    return _save_features(Features(schema, fields), path)


def _save_features(features: Features, path: str) -> list[int]:
    if features.offsets[-1] > MAX_FEATURES:
        raise FfmError(
            f"The fields have {features.offsets[-1]:,} features, over the limit of "
            f"{MAX_FEATURES:,}. Lower hash_buckets or max_size."
        )
    files.write(path, features.to_parquet())
    return list(features.sizes.tolist())


def _add_tokens(
    name: str, max_size: int, features: FieldFeatures, tokens: pa.Array
) -> FieldFeatures:
    if len(features.tokens):
        tokens = pa.concat_arrays([features.tokens, tokens])
    if len(tokens) == max_size:
        _log.info("Field %r keeps its max_size of %s tokens.", name, f"{max_size:,}")
    return dataclasses.replace(features, tokens=tokens)


def _check_size(
    fields: dict[str, FieldFeatures], pending_sizes: dict[str, tuple[int, int]]
) -> None:
    """Raises if the vocabularies, plus the (tokens, bytes) in `pending_sizes`, exceed a limit."""
    sizes = {
        name: np.add(_measure_vocabulary(features.tokens), pending_sizes.get(name, 0))
        for name, features in fields.items()
    }
    for index, (unit, limit) in enumerate({"tokens": MAX_TOKENS, "bytes": MAX_TOKEN_BYTES}.items()):
        total = sum(size[index] for size in sizes.values())
        if total > limit:
            largest = max(sizes, key=lambda name: sizes[name][index])
            raise FfmError(
                f"The vocabularies would hold {total:,} {unit}, over a model's limit of {limit:,}. "
                f"Give the largest, {largest!r}, a lower max_size, a higher min_count or "
                "hash_buckets."
            )


def _measure_vocabulary(tokens: pa.Array) -> tuple[int, int]:
    """Returns the table entries and token bytes. A non-ASCII token may have an alias entry."""
    if tokens.type != pa.string():
        return len(tokens), 0
    non_ascii_count = pc.string_is_ascii(tokens).false_count
    return len(tokens) + non_ascii_count, pc.sum(pc.binary_length(tokens), min_count=0).as_py()
