import subprocess
import sys

import pytest

from pipelines.cli.arguments import make_parser


def test_help_loads_no_heavy_library():
    code = "import sys, pipelines.cli.main as m; m.make_parser().format_help(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"tensorflow", "apache_beam", "numba", "pyarrow"} & set(loaded)


@pytest.mark.parametrize(
    "line",
    [
        "train run --k 4 --k 8",
        "train run --half --no-half",
        "evaluate --model m --input d.csv --group a --group b",
        "predict --model m --model n --input d.csv --output o.csv",
    ],
)
def test_an_option_with_two_values_is_rejected(line, capsys):
    with pytest.raises(SystemExit, match="2"):
        make_parser().parse_args(line.split())
    assert "given twice" in capsys.readouterr().err
