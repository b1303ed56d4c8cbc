"""Makes `python -m pipelines` equivalent to `ffm`."""

from pipelines.cli.process import run

run()
