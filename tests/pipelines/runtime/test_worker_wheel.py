import zipfile
from pathlib import Path

import pipelines
from pipelines.runtime.worker_wheel import build_wheel


def test_the_wheel_for_workers_holds_the_running_code_and_its_requirements(tmp_path):
    with zipfile.ZipFile(build_wheel(str(tmp_path))) as wheel:
        assert wheel.read("pipelines/__init__.py") == Path(pipelines.__file__).read_bytes()
        assert "ffm_model/storage/files.py" in wheel.namelist()
        [metadata] = [name for name in wheel.namelist() if name.endswith("METADATA")]
        assert b"Requires-Dist: tensorflow-transform" in wheel.read(metadata)
