import json

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ffm_model.config.errors import FfmError
from pipelines.readers.sources import jsonl
from pipelines.readers.sources.json_keys import scan_keys
from tests.helpers import read_rows
from tests.pipelines.readers.event_log import FLAT_SCHEMA
from tests.pipelines.readers.writers import write_json, write_text


def write_lines(tmp_path, lines):
    path = tmp_path / "events"
    texts = (line if isinstance(line, str) else json.dumps(line) for line in lines)
    path.write_bytes("\n".join(texts).encode(errors="surrogateescape"))
    return path


def read_tokens(path, *columns):
    rows, rejects = read_rows(path, {"label": "y", "fields": dict.fromkeys(columns, "categorical")})
    return [row[1:] for row in rows], [reject["line"] for reject in rejects]


@pytest.fixture
def short_head(monkeypatch):
    monkeypatch.setattr(jsonl, "_HEAD_BYTES", 64)


@pytest.fixture
def arrow_only(monkeypatch):
    monkeypatch.delattr(jsonl.JsonlSource, "_parse_in_python")


@pytest.mark.parametrize("optional", [False, True])
def test_a_key_in_only_the_last_row_is_read(tmp_path, short_head, arrow_only, caplog, optional):
    path = write_lines(tmp_path, [{"y": 0}] * 300 + [{"y": 1, "Geo": {"ZIP": "0815"}}])
    field = {"type": "categorical", "optional": optional}
    rows, _ = read_rows(path, {"label": "y", "fields": {"geo.zip": field}})
    assert rows == [(0, "")] * 300 + [(1, "0815")]
    assert not caplog.text


def test_a_key_in_no_row_is_reported_with_the_late_keys(tmp_path, short_head, caplog):
    path = write_lines(tmp_path, [{"y": 0}] * 300 + [{"y": 1, "browser": "a"}])
    with pytest.raises(FfmError, match=r"no column 'browsr'\. Did you mean 'browser'"):
        read_tokens(path, "browsr")
    read_rows(path, {"label": "y", "fields": {"os": {"type": "categorical", "optional": True}}})
    assert "No file has the optional column 'os'" in caplog.text


def test_each_row_is_matched_by_its_spelling(tmp_path, small_blocks):
    spellings = [
        {"app": {"os": "a"}},
        {"App": {"OS": "b"}},
        {"app.os": "c"},
        {" APP.OS ": "d"},
        {"app": {"os": None, "OS": "another column"}},
    ]
    path = write_lines(tmp_path, [row | {"y": 1} for row in spellings for _ in range(40)])
    expected = [(token,) for token in ("a", "b", "c", "d", "") for _ in range(40)]
    assert read_tokens(path, "app.os") == (expected, [])


def test_columns_that_differ_only_in_case_stay_separate(tmp_path, arrow_only):
    path = write_lines(tmp_path, [{"y": 1, "n": "lower"}, {"y": 1, "N": "upper"}])
    assert read_tokens(path, "n", "N") == ([("lower", ""), ("", "upper")], [])


def test_a_key_may_be_escaped_in_some_rows(tmp_path, arrow_only):
    path = write_lines(tmp_path, ['{"y": 1, "año": 1}', '{"y": 1, "a\\u00f1o" : 2}'])
    assert read_tokens(path, "año") == ([("1",), ("2",)], [])


@pytest.mark.parametrize(
    ("preamble", "rejected_lines"),
    [(["# dump v2", "", "/* two", "lines */"], [7]), (["// x"], [4]), (['"cut": 3}'], [1, 4])],
)
def test_leading_comments_are_skipped_and_other_text_is_rejected(
    tmp_path, arrow_only, preamble, rejected_lines
):
    path = write_lines(tmp_path, [*preamble, {"y": 1, "a": "p"}, {"y": 0, "a": "q"}, '{"y": 1'])
    assert read_tokens(path, "a") == ([("p",), ("q",)], rejected_lines)


def test_delimited_text_with_json_cells_is_not_json_lines():
    assert not jsonl.is_jsonl(b"payload\ty\n" + b'{"a": 1}\t1\n' * 5)


@pytest.mark.parametrize("neighbor", [5, -5, 2.5, "text", True, None, [3]])
def test_integers_of_any_length_keep_their_digits(tmp_path, neighbor):
    for ids in ([2**53 + 1, 2**63 - 1], [2**63, 2**64 + 1, -(10**30) - 1], [10**90 + 1]):
        path = write_lines(tmp_path, [{"y": 1, "id": value} for value in (*ids, neighbor)])
        tokens, rejected_lines = read_tokens(path, "id")
        assert tokens[:-1] == [(str(value),) for value in ids]
        assert not rejected_lines


def test_a_value_reads_the_same_alone_and_beside_other_types(tmp_path):
    values = [7, 1e-7, 1e21, 1.234, True, "1.5", float("nan"), float("inf"), {}, {"k": 1}, [2]]
    for field in ("numeric", "categorical"):
        schema = {"label": "y", "fields": {"v": field}}
        rows = [{"y": 1, "v": value} for value in values]
        alone = [read_rows(write_lines(tmp_path, [row]), schema)[0] for row in rows]
        together, rejects = read_rows(write_lines(tmp_path, rows), schema)
        assert together == [row for result in alone for row in result]
        assert [reject["line"] for reject in rejects][-2:] == [9, 10]


@pytest.mark.parametrize("invalid", ['"\\ud800"', '"\\udc00"', '"\udcff"'])
def test_invalid_unicode_rejects_a_row_only_in_a_used_column(tmp_path, invalid):
    lines = [f'{{"y": 1, "a": "ok", "note": {invalid}, {invalid}: 1}}', f'{{"y":1,"a":{invalid}}}']
    assert read_tokens(write_lines(tmp_path, lines), "a") == ([("ok",)], [2])


def test_unused_keys_of_any_shape_stay_on_the_arrow_path(tmp_path, arrow_only):
    extras = [1, "a", [[{}], 2], 10**40, None]
    rows = [{"y": 1, "a": n, "extra": extras[n % 5], "map": {f"k{n}": n}} for n in range(3000)]
    assert read_tokens(write_lines(tmp_path, rows), "a") == ([(str(n),) for n in range(3000)], [])


def test_an_object_split_over_lines_does_not_shift_other_rows(tmp_path):
    lines = ['{"y": 1, "a": 1}', '{"y": 1, "a": 2}{"y": 1}', '{"y": 1,', '"a": 3}', '{"y":1,"a":4}']
    assert read_tokens(write_lines(tmp_path, lines), "a") == ([("1",), ("4",)], [2, 3, 4])


KEYS = st.text('aB"\\:{[é ', min_size=1, max_size=2)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | KEYS,
    lambda children: st.lists(children, max_size=3) | st.dictionaries(KEYS, children, max_size=3),
    max_leaves=8,
)


def list_paths(value, path=()):
    yield path
    if isinstance(value, list):
        for item in value:
            yield from list_paths(item, path)
    elif isinstance(value, dict):
        for key, member in value.items():
            yield from list_paths(member, (*path, key))


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.dictionaries(KEYS, VALUES, max_size=3), min_size=1, max_size=4), st.booleans())
def test_the_scan_finds_every_path_that_python_parses(rows, ensure_ascii):
    lines = [json.dumps(row, ensure_ascii=ensure_ascii).encode() for row in rows]
    truncated = [line[:-1] for line in lines]
    keys, is_object = scan_keys(pa.array(truncated + lines, pa.large_binary()))
    assert np.array_equal(is_object, np.repeat([False, True], len(rows)))
    paths = set(list_paths(rows)) - {()}
    assert all(path in keys.find_paths(".".join(path)) for path in paths)
    assert set(keys.list_columns()) <= set(map(".".join, paths))


def test_broken_json_lines_are_rejected_and_mixed_types_are_read(tmp_path):
    valid_line = '{"y": 1, "a": "u", "x": 1}\n'
    unusual_lines = ['{"y": 0, "a": "cut', "[1]", valid_line.strip() * 2, '{"y": 0, "x": NaN}']
    for mixed, expected in (("", []), ('{"y": true, "a": 7, "x": "2.5"}\n', [(1, "7", 2.5)])):
        path = write_text(tmp_path / "a", valid_line + "\n".join(unusual_lines) + "\n\n" + mixed)
        rows, rejects = read_rows(path, FLAT_SCHEMA)
        assert rows == [(1, "u", 1), (0, "", None), *expected]
        assert [(value["line"], value["text"]) for value in rejects] == list(
            enumerate(unusual_lines[:3], 2)
        )


@pytest.mark.parametrize("late_keys", [{"b": {"c": "v"}}, {"b.c": "v"}])
def test_a_key_that_first_appears_late_is_read(tmp_path, late_keys):
    rows = (
        [{"y": 0, "a": "u"}] * 2345 + [{"y": 1, "a": "u"} | late_keys] + [{"y": 0, "a": "u"}] * 500
    )
    fields = {"a": "categorical", "b.c": {"type": "categorical", "optional": True}}
    actual, _ = read_rows(write_json(tmp_path / "a", rows), {"label": "y", "fields": fields})
    assert [row for row in actual if row[2]] == [(1, "u", "v")]
