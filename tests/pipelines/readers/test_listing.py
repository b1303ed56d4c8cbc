import pytest

from pipelines import FfmError
from tests.helpers import read_rows
from tests.pipelines.readers.event_log import FLAT_SCHEMA
from tests.pipelines.readers.writers import write_text


@pytest.mark.parametrize(
    ("log", "name"), [(".hoodie/0.commit", "Hudi"), ("metadata/v1.metadata.json", "Iceberg")]
)
def test_a_table_with_a_log_is_rejected_but_its_named_files_are_read(tmp_path, log, name):
    write_text(tmp_path / "t" / log, "{}")
    live = write_text(tmp_path / "t/data/d=1/part.csv", "y,a,x\n1,u,2\n")
    for pattern in (tmp_path, tmp_path / "t/data/d=1/*.csv"):
        with pytest.raises(FfmError, match=f"is an? {name} table"):
            read_rows(pattern, FLAT_SCHEMA)
    assert read_rows(live, FLAT_SCHEMA)[0] == [(1, "u", 2)]
