"""Converts rows that were decoded for one schema into the columns of another."""

import pyarrow as pa

from ffm_model.config.schema import Schema
from ffm_model.decoding.block import Block
from ffm_model.decoding.cells import as_numbers, as_text
from ffm_model.decoding.row_errors import RowErrors


def list_extra_columns(source: Schema, target: Schema) -> list[str]:
    """Returns the columns that `target` needs, and that decoding for `source` does not give."""
    text_columns = [name for name in target.text_columns if name not in source.text_columns]
    numeric_columns = [
        name for name in target.numeric_columns if name not in source.numeric_columns
    ]
    return text_columns + numeric_columns


def convert_block(block: Block, source: Schema, target: Schema) -> Block:
    """Returns the rows with the columns of `target`. The block must keep the extra columns."""
    if source.text_columns == target.text_columns and (
        source.numeric_columns == target.numeric_columns
    ):
        return block
    row_errors = RowErrors(len(block))
    texts = block.kept | dict(zip(source.text_columns, block.get_text_columns(), strict=True))
    numbers = block.kept | dict(
        zip(source.numeric_columns, map(pa.array, block.numbers), strict=True)
    )
    decimal = target.input.decimal
    converted = Block.from_columns(
        [as_text(texts[name], name, row_errors) for name in target.text_columns],
        [as_numbers(numbers[name], name, row_errors, decimal) for name in target.numeric_columns],
        block.labels,
        block.weights,
    )
    converted.extras = block.extras
    return converted
