import pytest

from pipelines import FfmError
from tests.helpers import read_rows
from tests.pipelines.readers.event_log import FLAT_SCHEMA
from tests.pipelines.readers.writers import write_text


@pytest.mark.parametrize("delimiter", ["::", "|~|", "§"])
def test_a_delimiter_may_be_long(tmp_path, small_blocks, delimiter):
    lines = ["y;a;x", *(f'1;"u;{n}";{n}' for n in range(200)), "1;2"]
    path = write_text(tmp_path / "a", "\n".join(lines).replace(";", delimiter))
    rows, [reject] = read_rows(path, FLAT_SCHEMA | {"input": {"delimiter": delimiter}})
    assert rows == [(1, f"u{delimiter}{n}", n) for n in range(200)]
    assert (reject["line"], reject["text"]) == (202, f"1{delimiter}2")


def test_backslash_escapes_are_named_and_then_read(tmp_path, small_blocks):
    lines = [r'1,"55\" TV, black",\N', r'0,"a\\,\"b\"",2', r"1,c:\d,3"] * 50
    path = write_text(tmp_path / "a", "\n".join(["y,a,x", *lines]))
    rows, _ = read_rows(path, FLAT_SCHEMA | {"input": {"backslash": True}})
    assert rows == [(1, '55" TV, black', None), (0, 'a\\,"b"', 2), (1, "c:\\d", 3)] * 50
    assert "backslash: true" in read_rows(path, FLAT_SCHEMA)[1][0]["reason"]


def test_two_stray_quotes_do_not_merge_the_rows_between(tmp_path):
    path = write_text(tmp_path / "a", 'y,a,x\n1,u,1\n1,"big,2\n' + "0,u,3\n" * 40 + '1,5",4\n')
    with pytest.raises(FfmError, match=r"line 3 that joins 42 lines.*quotes: false.*multiline"):
        read_rows(path, FLAT_SCHEMA)
    for setting, count in (({"quotes": False}, 43), ({"multiline": True}, 2)):
        assert len(read_rows(path, FLAT_SCHEMA | {"input": setting})[0]) == count
