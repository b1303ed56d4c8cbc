"""Delimited text, including its dialect and the splitting of its rows."""

import csv
import gzip
import io

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pipelines import FfmError
from tests.helpers import read_rows

SCHEMA = {"label": "y", "fields": {"città": "categorical", "net.price": "numeric"}}
CLEAN = "y,città,net.price\n1,Forlì,1234.5\n0,NA,\n1,Nice,-2.25\n"
ROWS = [(1, "Forlì", 1234.5), (0, "NA", None), (1, "Nice", -2.25)]
BODY = CLEAN.partition("\n")[2]
COLUMNS = {"columns": ["y", "città", "net.price"]}


def read_text(tmp_path, data, includes_label=True, schema=SCHEMA, **input_settings):
    (tmp_path / "d.csv").write_bytes(data.encode() if isinstance(data, str) else data)
    return read_rows(tmp_path / "d.csv", schema | {"input": input_settings}, includes_label)


VARIANTS = {
    "clean": CLEAN,
    **{f"separator {s!r}": CLEAN.replace(",", s) for s in "\t;|\x01"},
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last line break": CLEAN.rstrip(),
    "spaces": CLEAN.replace(",", " ,\u00a0 "),
    "spaces before quotes": 'y, "città", net.price\n1, "Forlì" , "1,234.5"\n0, NA,\n1, Nice, -2.25',
    "header case": CLEAN.replace("y,città,net.price", "Y,CITTÀ,Net.Price "),
    "empty rows": CLEAN.replace("\n0", "\n\n,,\n  \n0") + ",,\n\n",
    "title": 'Export of "clicks", March\n\nsep=,\n' + CLEAN,
    "other order": "net.price,x,y,città\n1234.5,a,1,Forlì\n,b,0,NA\n-2.25,c,1,Nice\n",
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "trailing separator on rows": "y,città,net.price\n" + BODY.replace("\n", ",\n"),
    "decimal commas": "y;città;net.price\n1;Forlì;1.234,5\n0;NA;\n1;Nice;\u22122,25\n",
    "labels": "y,città,net.price\nTRUE,Forlì,1.2345E3\n-1,NA,\n1.0,Nice,-2.25\n",
    **{
        f"missing {s}": CLEAN.replace("NA,", f"NA,{s}")
        for s in ["NA", "n/a", "NaN", "NULL", "None", "?", r"\N", "-"]
    },
    "gzip members": gzip.compress(CLEAN[:25].encode()) + gzip.compress(CLEAN[25:].encode()),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_common_variants_of_a_file_give_the_same_rows(tmp_path, name):
    assert read_text(tmp_path, VARIANTS[name]) == (ROWS, [])


@pytest.mark.parametrize(
    ("data", "input_settings", "message"),
    [
        (BODY, COLUMNS, r"input: \{columns"),
        ("|1x3 title\n" + BODY, COLUMNS, r"input: \{columns"),
        (CLEAN.encode("cp1252"), {"encoding": "cp1252"}, r"input: \{encoding"),
        (CLEAN.encode("utf-16"), {"encoding": "utf-16"}, r"input: \{encoding"),
        (CLEAN.replace(",", "^"), {"delimiter": "^"}, r"input: \{delimiter"),
    ],
)
def test_an_ambiguous_file_names_the_setting_that_reads_it(tmp_path, data, input_settings, message):
    with pytest.raises(FfmError, match=message):
        read_text(tmp_path, data)
    assert read_text(tmp_path, data, **input_settings) == (ROWS, [])


def test_listed_columns_allow_a_header_or_a_missing_label(tmp_path):
    assert read_text(tmp_path, CLEAN, **COLUMNS) == (ROWS, [])
    assert read_text(tmp_path, "Nice,2\n", includes_label=False, **COLUMNS) == (
        [(0, "Nice", 2)],
        [],
    )


def test_a_comma_that_could_be_either_mark_is_not_guessed(tmp_path):
    data = "y;città;net.price\n1;a;1,234\n"
    rows, [reject] = read_text(tmp_path, data)
    assert (rows, reject["value"]) == ([], "1,234")
    assert "decimal" in reject["reason"]
    assert read_text(tmp_path, data, decimal=",")[0] == [(1, "a", 1.234)]
    assert read_text(tmp_path, data, decimal=".")[0] == [(1, "a", 1234)]


def test_unusable_rows_keep_their_line_text_and_reason(tmp_path):
    invalid_lines = [b"2,a,1", b",a,1", b"1,a,abc", b"1,a", b"1,a,1,1", b"1,\xff,1", b'1,a,"1']
    rows, rejects = read_text(tmp_path, CLEAN.encode() + b"\n".join(invalid_lines))
    assert rows == ROWS
    assert [reject["line"] for reject in rejects] == list(range(5, 12))
    assert [reject["text"] for reject in rejects] == [
        line.decode(errors="backslashreplace") for line in invalid_lines
    ]
    reasons = ["not 0/1", "is missing", "not a number", "3 cells", "3 cells", "encoding", "3 cells"]
    for reject, reason in zip(rejects, reasons, strict=True):
        assert reason in reject["reason"]


def test_a_row_of_missing_cells_is_scored(tmp_path):
    assert read_text(tmp_path, "città,net.price\n,\n", includes_label=False) == (
        [(0, "", None)],
        [],
    )


def test_a_byte_order_mark_in_a_row_is_read_the_same_at_any_position(tmp_path):
    rows, rejects = read_text(tmp_path, "città,y,net.price\n" + '\ufeff"a,1,2\n' * 2)
    assert (rows, rejects) == ([(1, '"a', 2)] * 2, [])


def test_a_stray_quote_cannot_merge_rows(tmp_path):
    data = 'y,città,net.price\n1,"Big,1\n0,b,2\n1,"c" d,3\n'
    with pytest.raises(FfmError, match=r"unmatched quote on line 2.*quotes: false"):
        read_text(tmp_path, data)
    assert read_text(tmp_path, data, quotes=False)[0] == [
        (1, '"Big', 1),
        (0, "b", 2),
        (1, '"c" d', 3),
    ]
    assert read_text(tmp_path, 'y,città,net.price\n1,5" disk,1\n0,b,2')[0] == [
        (1, '5" disk', 1),
        (0, "b", 2),
    ]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=150)
@given(
    st.lists(st.text('ab,"\n\r é', max_size=30), min_size=1, max_size=25),
    st.sampled_from(["\n", "\r\n"]),
    st.integers(5, 90),
    st.booleans(),
)
def test_quoted_line_breaks_survive_any_split(
    tmp_path, monkeypatch, cells, line_ending, block_bytes, is_gzipped
):
    monkeypatch.setattr("pipelines.readers.sources.base.BLOCK_BYTES", block_bytes)
    monkeypatch.setattr("pipelines.readers.sources.delimited._PARSE_CHUNK_BYTES", block_bytes // 3)
    text = io.StringIO()
    rows = [(i % 2, f"<{cell}>", i) for i, cell in enumerate(cells)]
    quoting = csv.QUOTE_MINIMAL if line_ending == "\r\n" else csv.QUOTE_NONNUMERIC
    writer = csv.writer(text, lineterminator=line_ending, quoting=quoting)
    writer.writerows([COLUMNS["columns"], *rows, ("bad", "z", 0)])
    data = text.getvalue().encode()
    actual_rows, [reject] = read_text(
        tmp_path, gzip.compress(data) if is_gzipped else data, multiline=True
    )
    assert actual_rows == rows
    assert reject["line"] == len(data.splitlines())


@pytest.mark.parametrize("missing_bytes", [1, 9, 2000])
def test_a_truncated_gzip_file_fails_and_is_named(tmp_path, missing_bytes):
    data = gzip.compress((CLEAN + "".join(f"1,c{i},{i}\n" for i in range(50_000))).encode())
    with pytest.raises(FfmError, match=r"d\.csv.*truncated"):
        read_text(tmp_path, data[:-missing_bytes])


def test_missing_and_repeated_columns_are_named(tmp_path):
    with pytest.raises(FfmError, match=r"no column 'net.price'. Did you mean 'net_price'"):
        read_text(tmp_path, CLEAN.replace("net.", "net_"))
    with pytest.raises(FfmError, match="2 columns named 'y'"):
        read_text(tmp_path, "y,y,città,net.price\n1,0,a,1\n")


@pytest.mark.parametrize("size", [5 << 20, 20 << 20])
def test_a_row_over_the_limit_fails_the_file(tmp_path, size):
    with pytest.raises(FfmError, match="limit of 4 MiB"):
        read_text(tmp_path, CLEAN + "1," + "x" * size + ",1\n")


def test_a_cell_over_the_limit_is_rejected_not_truncated(tmp_path):
    schema = {"label": "y", "fields": {"t": {"type": "categorical", "separator": "|"}}}
    longest_cell = "|".join("a" * 10_000)
    rows, [reject] = read_text(
        tmp_path, f"y,t\n1,{longest_cell}\n0,{longest_cell}|a\n", schema=schema
    )
    assert rows == [(1, longest_cell)]
    assert "limit of 10,000 values" in reject["reason"]


@pytest.mark.parametrize(
    "text",
    [
        b"y,a,note\n1,p,\xff\xfe\n",
        b"y,a,caf\xe9\n1,p,x\n",
        b"y,note,a,note,\n1,x,p,x,x\n",
        b"y,a,note\n1,p,\x00\x1f\n",
    ],
)
def test_an_unused_column_cannot_fail_a_read(tmp_path, text):
    (tmp_path / "rows").write_bytes(text)
    assert read_rows(tmp_path / "rows", {"label": "y", "fields": {"a": "categorical"}}) == (
        [(1, "p")],
        [],
    )
