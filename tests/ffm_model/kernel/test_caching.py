import subprocess
import sys

from ffm_model.kernel.caching import compile_cached

SCRIPT = """
from pathlib import Path
import dependency
from ffm_model.kernel.caching import compile_cached

@compile_cached([Path(dependency.__file__)])
def get_value():
    return dependency.VALUE

print(get_value(), get_value.stats.cache_hits.total())
"""


def test_a_cached_function_is_recompiled_when_its_dependency_changes(tmp_path):
    (tmp_path / "main.py").write_text(SCRIPT)

    def run_script(value):
        (tmp_path / "dependency.py").write_text(f"VALUE = {value}")
        return subprocess.check_output([sys.executable, "-B", tmp_path / "main.py"], text=True)

    assert [run_script(1), run_script(1), run_script(2)] == ["1 0\n", "1 1\n", "2 0\n"]


def test_a_kernel_compiles_where_its_cache_cannot_be_written(monkeypatch):
    monkeypatch.setattr("numba.core.caching.CacheImpl._locator_classes", [])
    assert compile_cached([])(lambda x: x + 1)(1) == 2
