import runpy
import sys


def test_the_command_passes_its_options_to_a_suite(monkeypatch, tmp_path):
    received = []
    monkeypatch.setattr("benchmarks.retraining.simulation.retraining", received.append)
    arguments = ["retraining", "--work", str(tmp_path), "--runs", "4", "--data", "revenue"]
    monkeypatch.setattr(sys, "argv", ["benchmarks", *arguments])
    runpy.run_module("benchmarks", run_name="__main__")
    [options] = received
    assert options.work_directory == tmp_path
    assert options.run_count == 4
    assert options.workload_names == ["revenue"]
