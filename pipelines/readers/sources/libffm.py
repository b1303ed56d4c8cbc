"""Reads libffm's text format, `label field:feature:value ...`.

Field 3 becomes a column named `3`, whose cells are space-separated `feature:value` pairs.
"""

import dataclasses
import re
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ffm_model.config.errors import FfmError
from ffm_model.config.packing import NUMBER_PATTERN
from ffm_model.decoding.raw import ColumnSelection, RawBlock
from pipelines.readers.sources.base import InputFile
from pipelines.readers.sources.text import TextRows, TextSource, get_bom_length

_ENTRY = rf"\d+:[^\s:]+:{NUMBER_PATTERN}"
_THROUGH_FIRST_ENTRY = re.compile(rf"\s*([^\s,:]+\s+)*?{_ENTRY}(\s|$)".encode())
# The column indices of the words that belong to no selected field.
_LABEL = -1
_UNSELECTED = -2
_MALFORMED = -3


def is_libffm(head: bytes) -> bool:
    """Whether a file starts with labels and entries, and not with a header or a time of day."""
    text = head[get_bom_length(head) : 4096]
    prefix = _THROUGH_FIRST_ENTRY.match(text)
    if not prefix:
        return False
    rest_of_line = text[prefix.end() - 1 :].splitlines()[0]
    labels = prefix[0].split()[:-1]
    # In a file to score, a row id may replace the label.
    has_id = len(labels) == 1 and re.match(rf"\s*{_ENTRY}(\s|$)".encode(), rest_of_line)
    if not has_id and not all(re.fullmatch(NUMBER_PATTERN.encode(), label) for label in labels):
        return False
    return all(b":" in word for word in rest_of_line.split()[1:-1])


@dataclasses.dataclass(kw_only=True)
class LibffmSource(TextSource):
    """A libffm file.

    Attributes:
        fields: The selected field numbers.
        label: The name of the label column, or None if labels are not read.
    """

    names: list[str]
    fields: list[str]
    label: str | None

    @classmethod
    def open(cls, file: InputFile, head: bytes, selection: ColumnSelection) -> Self:
        """Checks that the required columns are the label and field numbers."""
        label = selection.label[0] if selection.includes_label else None
        fields = [name for name in selection.columns if name != label]
        for name in fields:
            if not re.fullmatch(r"0|[1-9][0-9]*", name) and name not in selection.optional:
                raise FfmError(
                    f"{file.path} is in libffm's format, whose columns are field numbers, so it "
                    f"has no column {name!r}. `ffm init {file.path} --label label` drafts a schema."
                )
        field_numbers = {int(field) for field in re.findall(rb"(?:^|\s)(\d+):", head)}
        names = [str(field) for field in sorted(field_numbers)]
        start = get_bom_length(head)
        return cls(file, quotes=False, start=start, names=names, fields=fields, label=label)

    def parse(self, rows: TextRows) -> RawBlock:
        row_count = len(rows.lines)
        word_lists = pc.ascii_split_whitespace(pc.ascii_trim_whitespace(self._decode_utf8(rows)))
        row_offsets = word_lists.offsets.to_numpy()  # [rows + 1]
        row_starts = row_offsets[:-1]
        # The words are dictionary-encoded, so that each distinct one is parsed once.
        encoded = pc.dictionary_encode(word_lists.values)
        dictionary = encoded.dictionary.cast(pa.string())  # [distinct words]
        codes = encoded.indices.to_numpy()  # [words]
        column_by_code, pairs = self._parse_entries(dictionary)

        has_label = ~np.asarray(pc.match_substring(dictionary, ":"))[codes[row_starts]]
        column_by_word = column_by_code[codes]
        column_by_word[row_starts[has_label]] = _LABEL
        row_by_word = np.repeat(np.arange(row_count, dtype=np.int32), np.diff(row_offsets))

        # Group the words by column, and give each column a dictionary of only its own pairs.
        order = np.argsort(column_by_word, kind="stable")
        column_indices = np.arange(len(self.fields) + 1, dtype=np.int16)
        column_offsets = np.searchsorted(column_by_word[order], column_indices)
        local_codes = np.empty(len(dictionary), np.int32)
        columns = {}
        for index, name in enumerate(self.fields):
            field_codes = np.flatnonzero(column_by_code == index)
            local_codes[field_codes] = np.arange(len(field_codes))
            words = order[column_offsets[index] : column_offsets[index + 1]]
            columns[name] = _build_column(
                pairs.take(field_codes), local_codes[codes[words]], row_by_word[words], row_count
            )
        if self.label:
            columns[self.label] = dictionary.take(pa.array(codes[row_starts], mask=~has_label))
        is_malformed = np.zeros(row_count, bool)
        is_malformed[row_by_word[column_by_word == _MALFORMED]] = True
        malformed = {"an entry is not of the form field:feature:value": is_malformed}
        return RawBlock(columns, rows.lines, rows.format_rows, malformed)

    def _parse_entries(self, words: pa.Array) -> tuple[np.ndarray, pa.Array]:
        """Returns each word's index in `fields`, and its `feature:value` pair."""
        entries = pc.extract_regex(words, rf"^0*(?P<field>\d+):(?P<pair>[^:]+:{NUMBER_PATTERN})$")
        indices = pc.index_in(entries.field("field"), pa.array(self.fields, pa.string()))
        indices = indices.fill_null(_UNSELECTED).to_numpy().astype(np.int16)
        indices[~np.asarray(entries.is_valid())] = _MALFORMED
        return indices, entries.field("pair")


def _build_column(pairs: pa.Array, codes: np.ndarray, rows: np.ndarray, row_count: int) -> pa.Array:
    """Builds one field's column from its entries: `pairs[codes[i]]` belongs to row `rows[i]`."""
    entry_counts = np.bincount(rows, minlength=row_count)
    if entry_counts.max() > 1:
        offsets = np.concatenate([[0], np.cumsum(entry_counts)])
        return pc.binary_join(pa.ListArray.from_arrays(offsets, pairs.take(codes)), " ")
    indices = np.full(row_count, len(pairs), np.int32)
    indices[rows] = codes
    return pa.DictionaryArray.from_arrays(indices, pa.concat_arrays([pairs, pa.array([""])]))
