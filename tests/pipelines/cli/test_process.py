import signal
import subprocess
import sys

import pytest

INTERRUPT_SCRIPT = """
import os, signal, sys, time
from pipelines.cli.process import run
module = sys.argv.pop(1)
scenario = sys.argv.pop(1)
def interrupt(*_):
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(60)
class Finalized:
    __del__ = interrupt
def hook(event, args):
    if event == "import" and args[0] == module:
        try:
            Finalized() if scenario == "in a finalizer" else interrupt()
        except KeyboardInterrupt:
            if scenario == "twice":
                interrupt()
            if scenario == "wrapped":
                raise ImportError("as compiled modules report it")
            raise
sys.addaudithook(hook)
run()
"""


@pytest.mark.parametrize(
    ("module", "scenario"),
    [("pydantic", "once"), ("pydantic", "twice"), ("yaml", "in a finalizer"), ("numpy", "wrapped")],
)
def test_ctrl_c_prints_one_line_during_any_import(module, scenario):
    command = [sys.executable, "-c", INTERRUPT_SCRIPT, module, scenario, "versions", "store"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 128 + signal.SIGINT
    assert process.stderr == "ffm: interrupted. Earlier results are unchanged.\n"
