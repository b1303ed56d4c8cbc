import pytest

from pipelines import FfmError
from tests.helpers import read_rows

OPTIONAL = {"type": "categorical", "optional": True}
FIELDS = {"a": "categorical", "b": OPTIONAL, "x": {"type": "numeric", "optional": True}}
OPTIONAL_SCHEMA = {"label": "y", "fields": FIELDS}


def test_a_file_with_no_header_may_lack_its_last_columns_unless_that_is_ambiguous(tmp_path):
    schema = OPTIONAL_SCHEMA | {"input": {"columns": ["y", "a", "b", "x"]}}
    (tmp_path / "d.csv").write_text("1,p,q\n")
    assert read_rows(tmp_path / "d.csv", schema) == ([(1, "p", "q", None)], [])
    with pytest.raises(FfmError, match=r"could be \['y', 'a', 'b'\] or \['a', 'b', 'x'\]"):
        read_rows(tmp_path / "d.csv", schema, labelled=False)
