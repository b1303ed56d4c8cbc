"""Finds pairs of fields that are worth crossing, and adds a cross to a run's records."""

import itertools
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from ffm_model.config import manifest as layout
from ffm_model.config.features import Features, FieldFeatures, pack_cross_tokens
from ffm_model.config.fields import Cross, has_values, is_training_only
from ffm_model.config.manifest import Split
from ffm_model.config.rows import Rows, make_rows
from ffm_model.config.schema import Schema
from ffm_model.export.scoring import RowScorer
from ffm_model.storage import files
from ffm_model.storage.records import ShardWriter, read_features, read_shard_records
from ffm_model.storage.tables import copy_tables
from ffm_model.training.dataset import Dataset
from pipelines.preprocessing.features.lookup import FeatureLookup
from pipelines.preprocessing.features.vocabulary import TokenCounts, find_vocabulary

_MAX_SCREENED_FIELDS = 24
_MAX_SCREENED_VALUES = 60_000_000
# L2 terms on a combination's weight, in units of a row's hessian.
_PRIORS = (1.0, 4.0, 16.0)
_MIN_GAIN = 5e-5


Pair = tuple[str, str]


def _list_uncrossed_pairs(data: Dataset) -> list[tuple[int, int]]:
    """Returns the pairs among the largest fields that can be crossed, and are not yet."""
    schema = data.manifest.data_schema
    sizes = data.manifest.field_sizes
    names = list(schema.fields)
    crossed = {frozenset(getattr(field, "cross", ())) for field in schema.fields.values()}
    usable = [
        index
        for index, field in enumerate(schema.fields.values())
        if not (has_values(field) or isinstance(field, Cross) or is_training_only(field))
    ]
    usable = sorted(sorted(usable, key=lambda index: -sizes[index])[:_MAX_SCREENED_FIELDS])
    return [
        (first, second)
        for first, second in itertools.combinations(usable, 2)
        if {names[first], names[second]} not in crossed
    ]


def make_cross_name(schema: Schema, pair: Pair) -> str:
    """Returns a name for a cross that no field or column has."""
    name = "_x_".join(pair)
    while name in schema.input_names or name in schema.fields:
        name += "_"
    return name


def screen_pairs(data: Dataset, score: RowScorer) -> list[Pair]:
    """Returns the most promising pairs, best first.

    Each combination takes one Newton step on the training rows' residuals, and the pair is ranked
    by what those steps gain on the validation rows.
    """
    names = list(data.manifest.data_schema.fields)
    pairs = _list_uncrossed_pairs(data)
    usable = {index for pair in pairs for index in pair}
    max_rows = min(
        _MAX_SCREENED_VALUES // max(1, len(pairs)), _MAX_SCREENED_VALUES // len(names), 2_000_000
    )
    train = data.train.read_sample(max_rows)
    valid = data.valid.read_sample(max_rows)
    weighted_derivatives = [
        data.task.compute_derivatives(score(rows), rows.labels) * rows.weights
        for rows in (train, valid)
    ]
    derivatives = np.concatenate(weighted_derivatives, axis=1) / train.weights.mean()
    ids = {
        index: np.concatenate([_get_field_ids(train, index), _get_field_ids(valid, index)])
        for index in usable
    }
    gains = {}
    for first, second in pairs:
        keys = pa.array(ids[first] << 32 | ids[second]).dictionary_encode().indices.to_numpy()
        gain = _estimate_newton_gain(keys, derivatives, train.num_rows)
        gains[names[first], names[second]] = gain / valid.num_rows
    promising = [pair for pair in gains if gains[pair] > _MIN_GAIN]
    return sorted(promising, key=lambda pair: -gains[pair])


def _estimate_newton_gain(keys: np.ndarray, derivatives: np.ndarray, train_row_count: int) -> float:
    """Returns the validation loss saved, to second order, by a Newton step for each key.

    `derivatives` is [2, rows], the gradients and hessians. The training rows come first.
    """

    def sum_by_key(rows: slice) -> list[np.ndarray]:
        return [np.bincount(keys[rows], values[rows], keys.max() + 1) for values in derivatives]

    gradients, hessians = sum_by_key(slice(train_row_count))
    valid_gradients, valid_hessians = sum_by_key(slice(train_row_count, None))
    steps = (gradients / (hessians + prior) for prior in _PRIORS)
    return max(step @ (valid_gradients - step * valid_hessians / 2) for step in steps)


def add_cross(data: Dataset, name: str, cross: Cross, directory: str) -> None:
    """Writes the records, features and manifest that preprocessing would, with one more field."""
    manifest = data.manifest
    old_features = read_features(data.run, data.manifest)
    parts = [list(old_features.schema.fields).index(part) for part in cross.cross]

    def get_part_indices(rows: Rows) -> np.ndarray:
        return np.stack(
            [_get_field_ids(rows, index) - old_features.offsets[index] for index in parts]
        )

    def count_combinations() -> Iterator[TokenCounts]:
        for rows in data.open_records(manifest.vocabulary_splits).scan():
            counts = np.ceil(rows.weights / (manifest.impression_weight or np.inf) - 1e-6).clip(1)
            yield TokenCounts(pack_cross_tokens(get_part_indices(rows)), counts.astype(np.int64))

    cross_features = FieldFeatures(
        find_vocabulary(count_combinations, cross.min_count, cross.max_size)
    )
    schema = old_features.schema.replace(fields=old_features.schema.fields | {name: cross})
    features = Features(schema, old_features.fields | {name: cross_features})
    # Only the cross is looked up, and it keeps its index after the others.
    lookup = FeatureLookup(features, only=name)
    records_dir = files.make_directory(files.join(directory, layout.RECORDS_DIR))
    splits = {}
    for split, records in manifest.splits.items():
        shards = []
        for shard in records.shards:
            path = files.join(data.run, layout.RECORDS_DIR, shard.name)
            blocks = read_shard_records(path, shard.offsets, data.num_fields)
            rows = Rows(*map(np.concatenate, zip(*blocks, strict=True)))
            ids = lookup.look_up_cross(get_part_indices(rows), data.num_fields).numpy()
            with ShardWriter(records_dir, shard.name) as writer:
                writer.add(_append_field(rows, ids))
            shards.append(writer.shard)
        splits[split] = Split(shards=shards)
    files.make_directory(files.join(directory, layout.TRANSFORM_DIR))
    tables_directory = files.join(directory, layout.TABLES_DIR)
    copy_tables(schema.tables, files.join(data.run, layout.TABLES_DIR), tables_directory)
    files.write(files.join(directory, layout.FEATURES_FILE), features.to_parquet())
    changes = {"data_schema": schema, "field_sizes": features.sizes.tolist(), "splits": splits}
    crossed = manifest.model_copy(update=changes | {"fingerprint": ""})
    files.write(files.join(directory, layout.MANIFEST_FILE), crossed.to_json())


def _get_field_ids(rows: Rows, field: int) -> np.ndarray:
    """Returns each row's one feature in a field."""
    entry_offsets = (
        rows.counts[:, :field].sum(axis=1, dtype=np.int64) if len(rows.counts) else field
    )
    return rows.ids[rows.compute_row_offsets()[:-1] + entry_offsets].astype(np.int64)


def _append_field(rows: Rows, ids: np.ndarray) -> Rows:
    """Gives each row one more field, with one feature."""
    ends = rows.compute_row_offsets()[1:]
    arrays = rows._asdict()
    arrays["ids"] = np.insert(rows.ids, ends, ids)
    if len(rows.values):
        arrays["values"] = np.insert(rows.values, ends, 1)
    arrays["counts"] = np.pad(rows.counts, [(0, 0), (0, 1)], constant_values=1)
    return make_rows(rows.counts.shape[1] + 1, **arrays)._replace(labels=rows.labels)
