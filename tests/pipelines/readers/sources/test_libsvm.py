import yaml

from pipelines import init
from tests.helpers import read_rows
from tests.pipelines.readers.writers import write_text


def test_libsvm_lines_are_one_weighted_field(tmp_path):
    text = "# a comment\n1 qid:3 2:1\t10:0.5 # note\n-1\n0 4:1 x\n"
    schema = yaml.safe_load(init(write_text(tmp_path / "ok", "1 2:1\n0 3:1\n"), "y"))
    schema["input"] = {"format": "libsvm"}
    rows, [reject] = read_rows(write_text(tmp_path / "a", text), schema)
    assert rows == [(1, "2:1 10:0.5"), (0, "")] and reject["line"] == 4
