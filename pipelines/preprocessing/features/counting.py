"""The Beam transform that counts tokens."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import apache_beam as beam
import pyarrow as pa
from apache_beam.pvalue import AsSingleton

from ffm_model.config.features import Features
from ffm_model.config.fields import Calendar, Cross
from ffm_model.config.schema import Schema
from ffm_model.decoding.block import Block
from ffm_model.storage import files
from pipelines.preprocessing.features.derived import derive_block
from pipelines.preprocessing.features.measure import CrossCounter, count_tokens
from pipelines.preprocessing.features.vocabulary import Candidates, Sketch, TokenCounts
from pipelines.runtime.scratch import Scratch, load_batch, save_batch

_MAX_INLINE_BYTES = 1 << 18


class StoredCandidates(NamedTuple):
    """Candidates whose keys are in the scratch file at `path`."""

    path: str
    sampled_below: int
    guaranteed_above: int

    def load(self) -> Candidates:
        """Reads the candidates."""
        return Candidates(
            load_batch(self.path)["keys"].to_numpy(), self.sampled_below, self.guaranteed_above
        )


class SpillableSketch(NamedTuple):
    """A sketch whose counts, if large, are spilled to `path`, since runners copy elements often."""

    sketch: Sketch
    path: str | None = None

    def load(self) -> Sketch:
        """Returns the sketch with its counts in memory."""
        if not self.path:
            return self.sketch
        tokens, counts = load_batch(self.path).columns
        return dataclasses.replace(self.sketch, chunks=[TokenCounts(tokens, counts.to_numpy())])


class CountTokens(beam.PTransform):
    """Maps blocks to a (field name, SpillableSketch) pair for each field of `count_fn`.

    `candidates` is a singleton of StoredCandidates by field name. If given, only those are counted.
    """

    def __init__(
        self, count_fn: "CountTokensFn", candidates: beam.PCollection | None = None
    ) -> None:
        super().__init__()
        self._count_fn = count_fn
        self._candidates = candidates

    def expand(self, blocks: beam.PCollection) -> beam.PCollection:
        candidates = AsSingleton(self._candidates) if self._candidates else None
        merge = beam.CombinePerKey(_MergeSketches(self._count_fn.scratch))
        return blocks | beam.ParDo(self._count_fn, candidates) | merge


@dataclasses.dataclass
class CountTokensFn(beam.DoFn):
    """Counts the fields in `names`. A cross reads its parts' features from `features_path`."""

    scratch: Scratch
    schema: Schema
    names: list[str]
    features_path: str | None

    def setup(self) -> None:
        self._load_candidates = functools.cache(StoredCandidates.load)
        load_features = functools.cache(
            lambda: Features.from_parquet(self.schema, files.read(self.features_path or ""))
        )
        self._get_cross_counter = functools.cache(lambda name: CrossCounter(load_features(), name))

    def process(self, block: Block, candidates: Any) -> Iterator[tuple[str, Sketch]]:
        with self.scratch.record_errors():
            block = derive_block(block, self.schema)
        for name in candidates or self.names:
            field = self.schema.fields[name]
            assert not isinstance(field, Calendar)
            if isinstance(field, Cross):
                counts = self._get_cross_counter(name).count(block)
            else:
                counts = count_tokens(block, self.schema.after_derive, name)
            if candidates:
                counts = counts.filter(
                    self._load_candidates(candidates[name]).contains(counts.tokens)
                )
            if len(counts.counts):
                yield name, Sketch.from_counts(counts, None if candidates else field.max_size)


@dataclasses.dataclass
class _MergeSketches(beam.CombineFn):
    scratch: Scratch

    def create_accumulator(self) -> SpillableSketch:
        return SpillableSketch(Sketch())

    def add_input(self, accumulator: SpillableSketch, sketch: Sketch) -> SpillableSketch:
        return SpillableSketch(accumulator.load().add(sketch))

    def merge_accumulators(self, accumulators: Iterable[SpillableSketch]) -> SpillableSketch:
        return functools.reduce(
            lambda merged, other: self.add_input(merged, other.load()), accumulators
        )

    def compact(self, accumulator: SpillableSketch) -> SpillableSketch:
        sketch = accumulator.sketch
        if not sketch.chunks or sketch.merge().tokens.nbytes <= _MAX_INLINE_BYTES:
            return accumulator
        with self.scratch.record_errors():
            path = save_batch(self.scratch.get_path(), pa.record_batch(sketch.merge()._asdict()))
        return SpillableSketch(dataclasses.replace(sketch, chunks=[]), path)

    def extract_output(self, accumulator: SpillableSketch) -> SpillableSketch:
        return self.compact(accumulator)
