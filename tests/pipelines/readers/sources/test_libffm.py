from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.helpers import read_rows

property_test = settings(
    suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=80
)
LIBFFM_FIELD = {"type": "categorical", "separator": " ", "weighted": True}
LIBFFM_SCHEMA = {"label": "label", "fields": dict.fromkeys(["0", "1", "12"], LIBFFM_FIELD)}
ENTRIES = st.tuples(
    st.sampled_from([0, 1, 5, 12]),
    st.integers(0, 10**20),
    st.sampled_from(["1", "0.25", "-3.5", "1e-05", "2E+3", ".5"]),
)


@property_test
@given(
    st.lists(
        st.tuples(st.sampled_from(["0", "1", "-1", "+1"]), st.lists(ENTRIES, max_size=6)),
        max_size=40,
    ),
    st.sampled_from([" ", "\t", "  "]),
    st.sampled_from(["\n", " \r\n"]),
)
def test_libffm_lines_parse_as_a_plain_split_does(
    tmp_path, small_blocks, rows, separator, line_ending
):
    rows = [("1", [(0, 1, "1")]), *rows]
    lines = (
        separator.join([label, *(f"{f}:{i}:{x}" for f, i, x in entries)]) for label, entries in rows
    )
    (tmp_path / "d.txt").write_text(line_ending.join(lines), newline="")
    expected = [
        (
            int(label) > 0,
            *(" ".join(f"{i}:{x}" for f, i, x in entries if f == n) for n in (0, 1, 12)),
        )
        for label, entries in rows
    ]
    assert read_rows(tmp_path / "d.txt", LIBFFM_SCHEMA) == (expected, [])


def test_libffm_lines_may_lack_a_label_but_not_a_value(tmp_path):
    (tmp_path / "d").write_text("0:5:1 1:6:2\n0:5 1:6:2\n1:7:x\n")
    rows, rejects = read_rows(tmp_path / "d", LIBFFM_SCHEMA, labelled=False)
    assert rows == [(0, "5:1", "6:2", "")]
    assert [reject["text"] for reject in rejects] == ["0:5 1:6:2", "1:7:x"]
