from tests.helpers import read_blocks, read_rows
from tests.pipelines.readers.event_log import FLAT_SCHEMA
from tests.pipelines.readers.writers import write_text


def test_partition_directories_give_columns(tmp_path):
    write_text(tmp_path / "A=a%2Fb%3Dc/x=1.5/part", "y\n1\n")
    write_text(tmp_path / "A=__HIVE_DEFAULT_PARTITION__/x=2/part", '{"y": 0}\n')
    write_text(tmp_path / "A=folder/x=3/part", "y,a\n1,file\n")
    assert sorted(read_rows(tmp_path, FLAT_SCHEMA)[0]) == [
        (0, "", 2),
        (1, "a/b=c", 1.5),
        (1, "file", 3),
    ]


def test_more_columns_of_the_same_rows_make_no_more_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr("pipelines.readers.sources.base.BLOCK_BYTES", 10_000)

    def count_blocks(width):
        names = ["y", *(f"c{index}" for index in range(1, width))]
        path = tmp_path / f"{width}.csv"
        path.write_text("\n".join([",".join(names), *[",".join("1" * width)] * 110]))
        return len(list(read_blocks(path, {"label": "y", "fields": {"c1": "numeric"}})))

    assert count_blocks(1000) == count_blocks(250) > count_blocks(50)
