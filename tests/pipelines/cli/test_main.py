import subprocess
import sys

import pytest

from pipelines.cli.main import main
from tests.test_docs import get_command_parsers


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit --schema none.yaml --train d.csv --output run", "Cannot read none.yaml"),
        ("fit --schema s.yaml --train *.tsv --output run", "No file matches '*.tsv'"),
        ("fit --schema s.yaml --train d.csv --valid s.yaml --output run", "has no column 'y'"),
        (
            "fit --schema s.yaml --train d.csv --output run --k many",
            "k: Input should be a valid int",
        ),
        ("fit --schema s.yaml --train d.csv --output run --epoch 3", "--epoch is not an option"),
        ("fit --schema s.yaml --train d.csv --output d.csv", "Cannot create"),
        ("fit --schema s.yaml --train d.csv --output run --runner=Nope", "Nope"),
        ("fit --schema s.yaml --train d.csv --output run[1]", "takes the [ for a pattern"),
        ("fit --schema s.yaml --train d.csv --output run --model linear --k 4", "be ignored"),
        ("fit --schema s.yaml --train d.csv --output run --smooth", "no field is cut into bins"),
        ("fit --schema s.yaml --train d.csv --output run --backend cpu --batch-size 9", "ignored"),
        (
            "fit --schema s.yaml --train d.csv --output run --runner=A --runner B",
            "--runner is given twice",
        ),
        ("train run", "holds no records"),
        ("predict --model run --input d.csv --output o.csv", "is not a model"),
    ],
)
def test_bad_input_gives_its_cause_and_writes_nothing(tmp_path, monkeypatch, capsys, line, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "s.yaml").write_text("label: y\nfields: {c: categorical}")
    (tmp_path / "d.csv").write_text("y,c\n" + "1,a\n0,b\n" * 20)
    assert main(line.split()) == 1
    assert message in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["d.csv", "s.yaml"]


IMPORT_COMMANDS = """
import sys
from ffm_model.startup import fast_imports, import_tensorflow
import pipelines

with fast_imports():
    import_tensorflow()
    pipelines.fit, pipelines.predict
    print(*sys.modules)
    import ffm_model.serving.listeners
    for command in sys.argv[1:]:
        getattr(pipelines, command)
"""


def test_every_command_starts_without_the_hidden_modules_and_fit_without_optional_ones():
    commands = get_command_parsers()
    output = subprocess.check_output([sys.executable, "-c", IMPORT_COMMANDS, *commands], text=True)
    assert not {"optuna", "lightgbm", "onnx", "mlflow", "deltalake"} & set(output.split())
