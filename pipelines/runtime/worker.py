"""Runs Beam's SDK worker without TensorFlow's start-up log, or a traceback on Ctrl-C."""

import runpy
import signal

from ffm_model.startup import import_tensorflow

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    import_tensorflow()
    runpy.run_module("apache_beam.runners.worker.sdk_worker_main", run_name="__main__")
