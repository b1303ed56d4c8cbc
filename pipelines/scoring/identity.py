"""Chooses the columns that identify a context or an item, from samples of the files."""

import logging
import re
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ffm_model.config.fields import Categorical, Numeric
from ffm_model.config.manifest import ModelInfo
from ffm_model.config.sections import normalize_name
from ffm_model.decoding.block import Block
from pipelines.scoring.group_key import combine_keys, hash_tokens
from pipelines.scoring.sampling import TokenSample

# These patterns match a column name in snake case.
_ID_SUFFIX = r"(_?(id|uuid|guid|key|code|number|no))?"
_USER_NAME = re.compile(
    rf"(user|customer|member|visitor|shopper|subscriber|viewer|person){_ID_SUFFIX}|uid"
)
_ITEM_NAME = re.compile(
    rf"(item|product|sku|article|movie|film|video|song|track|book|ad|listing|asin|isbn){_ID_SUFFIX}"
)
_ID_NAME = re.compile(r"(.*_)?(id|uuid|guid)")
_EVENT_NAME = re.compile(rf"(session|request|event|impression|order|transaction){_ID_SUFFIX}")
_QUANTITY_NAME = re.compile(
    r"(.*_)?(price|cost|amount|paid|count|quantity|qty|stock|rating|score|rank|position|age"
    r"|ts|time|timestamp|date|day|at)"
)
# Matches a value that is a fraction, a date or a time of day.
_QUANTITY_VALUE = r"^(-?\d*[.,]\d+$|\d{1,4}[-/.]\d\d?[-/.]\d{1,4}($|[T ])|\d\d?:\d\d)"

_log = logging.getLogger(__name__)


def _matches_name(pattern: re.Pattern[str], column: str) -> bool:
    """Whether a column's name matches, ignoring its case convention and punctuation."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", column)
    return bool(pattern.fullmatch(re.sub(r"[\W_]+", "_", normalize_name(words))))


def hash_columns(block: Block, columns: Sequence[str]) -> np.ndarray:
    """Returns each row's key, from its tokens in some kept columns."""
    return combine_keys([hash_tokens(block.kept[name]) for name in columns])


class IdentityChooser:
    """Distinguishes identifiers from attributes, by the schema and by column names and values.

    An attribute such as a price or a time changes between two rows about the same entity, so it
    must not be part of a key.
    """

    def __init__(self, info: ModelInfo) -> None:
        schema = info.data_schema
        self._vocabulary_sizes: dict[str, int] = {}
        for (name, field), size in zip(schema.fields.items(), info.field_sizes, strict=True):
            is_single_token = isinstance(field, Categorical) and not field.separator
            if is_single_token or (isinstance(field, Numeric) and field.encoding == "token"):
                self._vocabulary_sizes[normalize_name(schema.get_column(name))] = size
        self._event_columns = {normalize_name(column) for column in schema.label_columns}
        if schema.time:
            self._event_columns.add(normalize_name(schema.time.column))
        self._attribute_columns = set(
            map(normalize_name, [*schema.numeric_columns, *schema.multi_valued_columns])
        )

    def choose_catalog_key(self, catalog: TokenSample) -> list[str]:
        """Returns the columns whose values are equal in the catalog rows of one item."""
        row_count = _count_distinct(catalog, list(catalog))
        identifiers = self._find_identifiers(catalog)
        item_names = [column for column in identifiers if _matches_name(_ITEM_NAME, column)]
        id_names = [column for column in identifiers if _matches_name(_ID_NAME, column)]
        if item_names:
            key = [max(item_names, key=lambda column: _count_distinct(catalog, [column]))]
        else:
            # A key that most rows repeat is a category, and then only equal rows are one item.
            keys = [[column] for column in id_names]
            keys.sort(key=lambda key: _count_distinct(catalog, key), reverse=True)
            keys = [*keys[:1], identifiers, list(catalog)]
            key = next(key for key in keys if 2 * _count_distinct(catalog, key) >= row_count)
        if _count_distinct(catalog, key) < row_count:
            _log.warning(
                "Some catalog rows differ, but have the same %s. Each context gets only the "
                "best of them. If they are separate items, name the item's columns with --key.",
                " and ".join(map(repr, key)),
            )
        return key

    def choose_context_key(self, contexts: TokenSample, exclusions: TokenSample) -> list[str]:
        """Returns the column that matches exclusions to contexts, or none if none identifies."""
        return self._choose_shared_column(contexts, exclusions, _USER_NAME)

    def choose_item_key(self, catalog: TokenSample, exclusions: TokenSample) -> list[str]:
        """Returns the columns that match exclusions to items, or none if none identifies."""
        key = self._choose_shared_column(catalog, exclusions, _ITEM_NAME)
        if not key or _matches_name(_ITEM_NAME, key[0]) or _matches_name(_ID_NAME, key[0]):
            return key
        # With no id, an item is a combination of tokens, such as a color and a size.
        for column in self._find_shared_identifiers(catalog, exclusions):
            if _count_distinct(catalog, [*key, column]) > _count_distinct(catalog, key):
                key.append(column)
        return key

    def _choose_shared_column(
        self, entities: TokenSample, exclusions: TokenSample, entity_name: re.Pattern[str]
    ) -> list[str]:
        columns = self._find_shared_identifiers(entities, exclusions)
        if any(_matches_name(entity_name, column) for column in exclusions):
            # If the two files spell this name differently, no other column can replace it.
            columns = [column for column in columns if _matches_name(entity_name, column)]

        def count_values(column: str) -> tuple[int, int]:
            return _count_distinct(entities, [column]), _count_distinct(exclusions, [column])

        def has_common_value(column: str) -> bool:
            return bool(pc.is_in(exclusions[column], entities[column]).true_count)

        fields = [column for column in columns if normalize_name(column) in self._vocabulary_sizes]
        others = [column for column in columns if column not in fields]
        field = max(
            fields, key=lambda name: self._vocabulary_sizes[normalize_name(name)], default=None
        )
        other = max(
            others, key=lambda name: (has_common_value(name), count_values(name)), default=None
        )
        if field is None or other is None:
            return [column for column in (field, other) if column is not None]
        # A column outside the model wins if it is a finer id that recurs between the files.
        field_counts = count_values(field)
        other_counts = count_values(other)
        is_finer = other_counts[0] >= field_counts[0] and other_counts[1] > field_counts[1]
        if _matches_name(entity_name, other):
            is_finer = other_counts > field_counts
        elif _matches_name(_EVENT_NAME, other):
            is_finer = False
        return [other if is_finer and has_common_value(other) else field]

    def _find_shared_identifiers(self, entities: TokenSample, exclusions: TokenSample) -> list[str]:
        identifiers = self._find_identifiers(exclusions)
        return [column for column in self._find_identifiers(entities) if column in identifiers]

    def _find_identifiers(self, sample: TokenSample) -> list[str]:
        return [column for column in sample if self._can_identify(column, sample[column])]

    def _can_identify(self, column: str, tokens: pa.Array) -> bool:
        if normalize_name(column) in self._event_columns:
            return False
        is_named = any(_matches_name(name, column) for name in (_USER_NAME, _ITEM_NAME, _ID_NAME))
        if is_named or normalize_name(column) in self._vocabulary_sizes:
            return True
        if normalize_name(column) in self._attribute_columns or _matches_name(
            _QUANTITY_NAME, column
        ):
            return False
        quantity_count = pc.match_substring_regex(tokens, _QUANTITY_VALUE).true_count
        return bool(2 * quantity_count <= len(tokens))


def _count_distinct(sample: Mapping[str, pa.Array], columns: Sequence[str]) -> int:
    if not columns:
        return 0
    table = pa.table({column: sample[column] for column in columns})
    return len(table.group_by(table.column_names).aggregate([]))
