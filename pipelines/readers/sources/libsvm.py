"""Reads the text format of libsvm and libfm, `label index:value ...`.

It has no fields, so a line's pairs are one cell of the column `features`.
"""

import dataclasses
import re
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ffm_model.config.packing import NUMBER_PATTERN
from ffm_model.decoding.raw import ColumnSelection, RawBlock, find_columns
from pipelines.readers.sources.base import InputFile
from pipelines.readers.sources.text import TextRows, TextSource, get_bom_length

FEATURES = "features"
_QUERY = "qid"
_LINE = (
    rf"^\s*(?P<label>[^\s:#]+)?(?:\s+qid:(?P<{_QUERY}>\S+))?"
    rf"(?P<{FEATURES}>(?:(?:^|\s+)\d+:{NUMBER_PATTERN})*)\s*(?:#.*\s*)?$"
)


def is_libsvm(head: bytes) -> bool:
    """Whether a file's first lines are labels and pairs."""
    lines = head[get_bom_length(head) :].decode(errors="replace").splitlines()
    # The last line may be truncated. If it is the only one, its last word is dropped instead.
    lines = lines[:-1][:20] or [line.rpartition(" ")[0] or line for line in lines]
    matches = [re.fullmatch(_LINE, line) for line in lines]
    are_valid = all(
        match and re.fullmatch(NUMBER_PATTERN, match["label"] or "0") for match in matches
    )
    return are_valid and any(match and match[FEATURES] for match in matches)


@dataclasses.dataclass(kw_only=True)
class LibsvmSource(TextSource):
    """A libsvm file. `groups` maps each selected column to its capture group in `_LINE`."""

    names: list[str]
    groups: dict[str, str]

    @classmethod
    def open(cls, file: InputFile, head: bytes, selection: ColumnSelection) -> Self:
        """Checks that the required columns are the label, `features` or `qid`."""
        names = [selection.label[0] if selection.label else "label", _QUERY, FEATURES]
        indices = find_columns(selection, names, f"{file.path}, in libsvm's format,")
        groups = {name: ("label", _QUERY, FEATURES)[index] for name, index in indices.items()}
        return cls(file, quotes=False, start=get_bom_length(head), names=names, groups=groups)

    def parse(self, rows: TextRows) -> RawBlock:
        texts = self._decode_utf8(rows)
        is_data = ~np.asarray(pc.starts_with(texts, "#"))
        rows = rows.filter(is_data)
        matches = pc.extract_regex(texts.filter(is_data), _LINE)
        columns = {}
        for name, group in self.groups.items():
            column = pc.struct_field(matches, group)
            if group == FEATURES:
                column = pc.replace_substring(pc.ascii_trim_whitespace(column), "\t", " ")
            columns[name] = column.cast(pa.string())
        malformed = {"an entry is not of the form index:value": np.asarray(matches.is_null())}
        return RawBlock(columns, rows.lines, rows.format_rows, malformed)
