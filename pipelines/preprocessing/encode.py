"""The Transform stage, in which tf.Transform applies the graph, and the writer of its output."""

import dataclasses
import logging
from collections.abc import Iterator
from typing import Any

import apache_beam as beam
import numpy as np
import pyarrow as pa
from apache_beam.pvalue import AsSingleton
from apache_beam.transforms.window import GlobalWindows
from apache_beam.typehints.decorators import no_annotations
from tensorflow_metadata.proto.v0 import schema_pb2
from tfx_bsl.tfxio.tensor_adapter import TensorAdapter, TensorAdapterConfig

from ffm_model.config.features import Features
from ffm_model.config.manifest import (
    FEATURES_FILE,
    GATE,
    RECORDS_DIR,
    TRAIN,
    VALID,
)
from ffm_model.config.packing import RAGGED_INPUTS, get_packed_input_names
from ffm_model.config.rows import make_rows
from ffm_model.config.schema import Schema
from ffm_model.decoding.block import ORDINALS, Block
from ffm_model.models.tasks.base import create_task
from ffm_model.progress import progress
from ffm_model.storage import files
from ffm_model.storage.records import ShardWriter
from pipelines.preprocessing.config import RecordsConfig
from pipelines.preprocessing.features.save import make_output_metadata, save_transform
from pipelines.preprocessing.parts import Holdout, Part, PartLoader, group_parts
from pipelines.runtime.beam_internals import disable_size_sampling
from pipelines.runtime.elements import DistributeItems
from pipelines.runtime.scratch import Scratch
from pipelines.runtime.tft_internals import GraphDirectory, tft_beam

_INPUT_TYPES = {
    "cells": pa.large_binary(),
    "cell_columns": pa.int32(),
    "codes": pa.int32(),
    "numbers": pa.float64(),
}
# These bypass the graph, so that the exported model needs no label.
_PASSTHROUGH_TYPES = {
    "labels": pa.float64(),
    "weights": pa.float64(),
    "ordinals": pa.int64(),
    "splits": pa.int8(),
    "group_ids": pa.int64(),
}
_SPLITS = (GATE, TRAIN, VALID)

_log = logging.getLogger(__name__)


class Encode(beam.PTransform):
    """Saves the transform graph, and has tf.Transform apply it to every split.

    The inputs are one StagedDataset, one Holdout, and the output of `AnalyzeParts`. The output has
    the encoded batches that `WriteShardsFn` takes.
    """

    def __init__(self, config: RecordsConfig) -> None:
        super().__init__()
        self._config = config

    @no_annotations  # Beam takes hints only from a single PCollection, and warns of others.
    def expand(self, inputs: tuple[beam.PCollection, ...]) -> beam.PCollection:
        staging, holdout, field_sizes = inputs
        config = self._config
        scratch = config.scratch
        adapter_config = _make_adapter_config(config.schema)
        graph = field_sizes | "SaveGraph" >> scratch.map(_start_encoding, config)
        graph = disable_size_sampling(
            graph
        )  # Its coder pickles, so GraphDirectory.__reduce__ runs.
        load = scratch.flat_map(
            _load_batches, AsSingleton(holdout), config.make_loader(), adapter_config.arrow_schema
        )
        batches = disable_size_sampling(
            staging
            | "GroupParts" >> beam.Map(lambda staged: group_parts(staged.parts))
            | DistributeItems()
            | "LoadBlocks" >> load
        )
        dataset = (batches, adapter_config)
        transform_fn = (graph, make_output_metadata(config.schema))
        with tft_beam.Context(scratch.directory, passthrough_keys=set(_PASSTHROUGH_TYPES)):
            transform = tft_beam.TransformDataset(output_record_batches=True)
            encoded, _ = (dataset, transform_fn) | transform
        return disable_size_sampling(encoded)


def _start_encoding(field_sizes: list[int], config: RecordsConfig) -> GraphDirectory:
    _log.info("Encoding rows as %s features.", f"{sum(field_sizes):,}")
    files.make_directory(files.join(config.directory, RECORDS_DIR))
    features_path = files.join(config.directory, FEATURES_FILE)
    features = Features.from_parquet(config.schema, files.read(features_path))
    progress.start("Encoding")
    return GraphDirectory(save_graphs(features, config.directory, config.include_raw_graph))


def save_graphs(features: Features, run_directory: str, raw: bool) -> str:
    """Saves the packed graph, whose path it returns, and with `raw` the rest of the transform."""
    specs = TensorAdapter(_make_adapter_config(features.schema)).TypeSpecs()
    return save_transform(features, run_directory, specs, raw)


def _make_adapter_config(schema: Schema) -> TensorAdapterConfig:
    widths = {"codes": len(schema.text_columns), "numbers": len(schema.numeric_columns)}
    representations = {
        name: schema_pb2.TensorRepresentation() for name in get_packed_input_names(schema)
    }
    for name, representation in representations.items():
        if name in RAGGED_INPUTS:
            representation.ragged_tensor.feature_path.step.append(name)
        else:
            representation.dense_tensor.column_name = name
            representation.dense_tensor.shape.dim.add(size=widths[name])
    types = {name: _INPUT_TYPES[name] for name in representations} | _PASSTHROUGH_TYPES
    arrow_schema = pa.schema({name: pa.large_list(dtype) for name, dtype in types.items()})
    return TensorAdapterConfig(arrow_schema, representations)


def _load_batches(
    group: list[Part], holdout: Holdout, loader: PartLoader, arrow_schema: pa.Schema
) -> Iterator[pa.RecordBatch]:
    for part in group:
        block, row_counts = loader.load(part, holdout, *_SPLITS)
        if len(block):
            yield _to_record_batch(block, row_counts, group[0].first_ordinal, arrow_schema)


def _to_record_batch(
    block: Block, row_counts: list[int], group_id: int, arrow_schema: pa.Schema
) -> pa.RecordBatch:
    """Returns a part's rows, split after split, in the form that tf.Transform takes."""
    flat_columns = block.pack() | {
        "labels": block.labels,
        "weights": block.weights,
        "ordinals": block.extras[ORDINALS],
        "splits": np.repeat(np.arange(len(_SPLITS)), row_counts),
        "group_ids": np.full(len(block), group_id),
    }
    columns = []
    for field in arrow_schema:
        array = flat_columns[field.name]
        values = pa.array(array.ravel()) if isinstance(array, np.ndarray) else array
        row_size = len(values) if field.name in RAGGED_INPUTS else len(values) // len(block)
        offsets = np.minimum(np.arange(len(block) + 1) * row_size, len(values))
        columns.append(pa.LargeListArray.from_arrays(offsets, values.cast(field.type.value_type)))
    return pa.RecordBatch.from_arrays(columns, schema=arrow_schema)


@dataclasses.dataclass
class WriteShardsFn(beam.DoFn):
    """Writes a shard for each split of each group of parts, whose batches arrive consecutively.

    For each group, it yields the shards by split and the number of input rows in them.
    """

    scratch: Scratch
    schema: Schema
    records_dir: str

    def start_bundle(self) -> None:
        self._group_id = -1
        self._row_count = 0
        self._writers: dict[str, ShardWriter] = {}

    def process(self, encoded: tuple[pa.RecordBatch, Any]) -> Iterator[Any]:
        batch = encoded[0]
        arrays = {name: batch[name].flatten().to_numpy() for name in batch.schema.names}
        splits = arrays["splits"]
        ordinals = arrays["ordinals"]
        if arrays["group_ids"][0] != self._group_id:
            yield from self.finish_bundle()
            self._group_id = arrays["group_ids"][0]
        bounds = [0, *(np.flatnonzero(np.diff(splits)) + 1), len(splits)]
        all_rows = make_rows(len(self.schema.fields), **arrays)
        if create_task(self.schema).has_float64_labels:
            all_rows = all_rows._replace(labels=arrays["labels"])
        split_rows = all_rows.split(bounds)
        with self.scratch.record_errors():
            for start, rows in zip(bounds[:-1], split_rows, strict=True):
                split = _SPLITS[splits[start]]
                if split not in self._writers:
                    # A name that depends only on the rows makes a retry replace its own file.
                    name = f"{split}-{ordinals[start]:019}.tfrecord"
                    self._writers[split] = ShardWriter(self.records_dir, name)
                self._writers[split].add(rows)
        # An aggregated row can be in several splits.
        self._row_count += int(np.count_nonzero(np.bincount(ordinals - ordinals.min())))

    def finish_bundle(self) -> Iterator[Any]:
        row_count = self._row_count
        writers = self._writers
        self.start_bundle()
        with self.scratch.record_errors():
            for writer in writers.values():
                writer.close()
        if writers:
            shards = {split: writer.shard for split, writer in writers.items()}
            yield GlobalWindows.windowed_value((shards, row_count))
