"""Reads the first rows of a job's input in the launcher, to configure the job."""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from ffm_model.config.manifest import ModelInfo
from ffm_model.decoding.decode import DecodeOptions
from ffm_model.decoding.tokens import normalize_cells
from pipelines.readers.read import ReadBlock, read_span
from pipelines.readers.sources.base import InputFile, Source
from pipelines.readers.sources.catalog import open_sources

# The tokens of each column, for the same rows.
TokenSample = dict[str, pa.StringArray]

_SAMPLE_ROWS = 1 << 16


def read_blocks(sources: Sequence[Source], options: DecodeOptions) -> Iterator[ReadBlock]:
    """Lazily yields the blocks of all the `sources`, in input order."""
    for index, source in enumerate(sources):
        yield from read_span((index, (source, source.get_full_span())), options)


def read_sample(files: Sequence[InputFile], columns: Sequence[str], info: ModelInfo) -> TokenSample:
    """Returns the tokens of some columns in the first blocks of `files`."""
    if not columns:
        return {}
    schema = info.data_schema
    options = DecodeOptions(
        schema, keep_if_present=tuple(columns), excluded_columns=frozenset(schema.input_names)
    )
    chunks = {column: [pa.array([], pa.string())] for column in columns}
    row_count = 0
    sources = open_sources(files, schema.input, options.selection, info.decimal)
    for read in read_blocks(sources, options):
        block = read.decoded.block
        for column, cells in block.kept.items():
            chunks[column].append(normalize_cells(cells.dictionary).take(cells.indices))
        row_count += len(block)
        if row_count >= _SAMPLE_ROWS:
            break
    return {column: pa.concat_arrays(arrays) for column, arrays in chunks.items()}
