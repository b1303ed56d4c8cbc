import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipelines.scoring.output import ScoreWriter
from tests.helpers import read_csv

FORMULAS = ["=1+1", "@x", "-2+cmd|' /C x'!A0"]
HARMLESS_TEXTS = ["-5.5", "-abc_1", 'a,"b"\nc', "007"]


def encode_texts(texts):
    return pa.array(texts, pa.string()).dictionary_encode()


def write_notes(output, parts):
    """Writes each array of `parts` as the `note` column of one part, and concatenates them."""
    writer = ScoreWriter(output.suffix, ["note"], "probability")
    paths = []
    for index, notes in enumerate(parts):
        columns = [notes, pa.repeat(0.5, len(notes)), encode_texts([None] * len(notes))]
        paths.append(writer.write_part(str(output.parent), str(index), columns))
    writer.concatenate_parts(paths, str(output))
    return output


@pytest.mark.parametrize(("extension", "delimiter"), [(".csv", ","), (".tsv", "\t")])
def test_only_formulas_are_escaped_in_delimited_text(tmp_path, extension, delimiter):
    parts = map(encode_texts, [FORMULAS, [], HARMLESS_TEXTS])
    rows = read_csv(write_notes(tmp_path / f"out{extension}", parts), delimiter=delimiter)
    assert [row["note"] for row in rows] == [f"'{text}" for text in FORMULAS] + HARMLESS_TEXTS


def test_text_is_unchanged_in_parquet(tmp_path):
    output = write_notes(tmp_path / "out.parquet", map(encode_texts, [FORMULAS, HARMLESS_TEXTS]))
    assert pq.read_table(output)["note"].to_pylist() == FORMULAS + HARMLESS_TEXTS


@pytest.mark.parametrize(("value", "expected"), [(2.5, [1.0, 2.5]), ("x", ["1", "x"])])
def test_parquet_parts_of_different_types_get_a_common_type(tmp_path, value, expected):
    output = write_notes(tmp_path / "out.parquet", [pa.array([1]), pa.array([value])])
    assert pq.read_table(output)["note"].to_pylist() == expected


@pytest.mark.parametrize(("extension", "delimiter"), [(".csv", ","), (".tsv", "\t")])
def test_a_kept_columns_header_is_escaped_as_its_cells_are(tmp_path, extension, delimiter):
    names = ["=SUM(A1)", "@user", 'a,"b"']
    writer = ScoreWriter(extension, names, "probability")
    columns = [encode_texts([text]) for text in [*names, "probability", "reason"]]
    writer.concatenate_parts(
        [writer.write_part(str(tmp_path), "0", columns)], str(tmp_path / "output")
    )
    header, row = (tmp_path / "output").read_text().splitlines()
    assert header == row
    assert header.split(delimiter)[:2] == ["'=SUM(A1)", "'@user"]
