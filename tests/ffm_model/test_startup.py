import os
import shutil
import subprocess
import sys

import pytest


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_cusolver_is_found_in_pips_layout_and_a_missing_library_is_named(tmp_path):
    for path in ("nvidia/cusolver/lib/libcusolver.so.11", "driver/libcuda.so.1"):
        (tmp_path / path).parent.mkdir(parents=True)
        options = ["-shared", "-xc", os.devnull, f"-Wl,-soname,{os.path.basename(path)}"]
        subprocess.check_call(["cc", *options, "-o", tmp_path / path])
    script = (
        "from ffm_model import startup\n"
        "print(startup._get_load_error('libcusolver.so.11') is None)\n"
        "startup._prepare_gpu()\n"
        "print(startup._get_load_error('libcusolver.so.11') is None)\n"
        "print(startup.explain_missing_gpu())\n"
    )
    environment = {"PYTHONPATH": str(tmp_path), "LD_LIBRARY_PATH": str(tmp_path / "driver")}
    output = subprocess.check_output(
        [sys.executable, "-c", script], env=os.environ | environment, text=True
    )
    assert output.startswith("False\nTrue\nlibcudart.so.12: cannot open")
