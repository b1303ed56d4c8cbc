"""The benchmark command: `python -m benchmarks SUITE... --libffm PATH --work DIR`."""

import argparse
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from ffm_model.startup import import_tensorflow

Suites = dict[str, Callable[..., None]]


def main() -> None:
    """Runs the chosen suites, and prints their tables."""
    original_variables = set(os.environ)
    import_tensorflow()
    from benchmarks.bench import BenchmarkOptions

    suites = _import_suites()
    # The imports set environment variables, which the peers' processes must not inherit.
    for name in os.environ.keys() - original_variables:
        del os.environ[name]
    args = _make_parser(suites).parse_args()
    suite_names = args.suites
    if "all" in suite_names:
        suite_names = [name for name in suites if name not in ("bundle", "retrieval")]
    with tempfile.TemporaryDirectory() as temporary_directory:
        bench = BenchmarkOptions(
            (args.work or Path(temporary_directory)).resolve(),
            args.data,
            repeats=args.repeats,
            k_values=args.k,
            thread_counts=args.threads,
            libffm=args.libffm,
            xlearn=args.xlearn,
            seed=args.seed,
            peer_python=args.peer_python,
            fwumious=args.fwumious,
            baseline=args.baseline,
            rows_per_day=args.rows,
            run_count=args.runs,
            policies=args.policies,
        )
        for name in suite_names:
            suites[name](bench)


def _import_suites() -> Suites:
    from benchmarks import (
        breadth,
        commands,
        devices,
        joins,
        latency,
        onnx_latency,
        quality,
        retrieval,
        training,
    )
    from benchmarks.retraining import simulation, timing

    return {
        "epochs": training.measure_epochs,
        "memory": training.measure_memory,
        "small-fit": training.measure_small_fit,
        "feed": training.measure_record_reader,
        "xla": devices.measure_xla_step,
        "bundle": devices.write_bundle,
        "breadth": breadth.measure_breadth,
        "end-to-end": commands.measure_end_to_end,
        "preprocess": commands.measure_preprocess,
        "start-up": commands.measure_start_up,
        "scaling": commands.measure_scaling,
        "formats": commands.measure_formats,
        "crosses": commands.measure_crosses,
        "joins": joins.measure_joins,
        "large-tables": joins.measure_large_tables,
        "accuracy": quality.measure_accuracy,
        "deepfm": quality.measure_deepfm,
        "retrieval": retrieval.measure_retrieval,
        "retrieval-epochs": retrieval.measure_retrieval_epochs,
        "shrinking": quality.measure_compression,
        "warm-start": timing.warm_start,
        "retraining": simulation.retraining,
        "serving": latency.measure_serving,
        "onnx": onnx_latency.measure_onnx,
        "one-row": latency.measure_one_row,
        "reloads": latency.measure_reloads,
        "recommending": latency.measure_recommend,
    }


def _make_parser(suites: Suites) -> argparse.ArgumentParser:
    from benchmarks.retraining import deployment, logs
    from benchmarks.workloads import GENERATED_WORKLOADS

    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        epilog="\n".join(f"{name:<18}{suite.__doc__}" for name, suite in suites.items()),
    )
    parser.add_argument("suites", nargs="+", choices=[*suites, "all"], metavar="SUITE")
    peer_paths = {
        "--libffm": "ffm-train, in the same directory as ffm-predict",
        "--xlearn": "xlearn_train",
        "--fwumious": "libfw.so, in the same directory as fw",
        "--baseline": "a checkout of an earlier release",
    }
    for flag, description in peer_paths.items():
        parser.add_argument(flag, type=lambda path: Path(path).resolve(), help=description)
    parser.add_argument(
        "--peer-python",
        type=Path,
        help="a Python with catboost, lightgbm, deepctr-torch, implicit and lightfm-next",
    )
    parser.add_argument("--work", type=Path, help="the directory that caches generated data")
    parser.add_argument(
        "--data",
        nargs="+",
        default=[],
        help=f"any of {', '.join(GENERATED_WORKLOADS)}, or directories that hold schema.yaml, "
        "train.csv, valid.csv and test.csv (default: depends on the suite). `retraining` takes "
        f"{', '.join(logs.GENERATORS)}, or a directory of MovieLens",
    )
    parser.add_argument("--seed", type=int, default=0, help="for retraining")
    parser.add_argument("--rows", type=int, help="for retraining: the rows of a generated day")
    parser.add_argument("--runs", type=int, default=30, help="for retraining: the daily runs")
    parser.add_argument(
        "--policies",
        nargs="+",
        choices=deployment.POLICIES,
        default=deployment.POLICIES,
        help="for retraining: regret needs cold and warm, and faults are injected into the first",
    )
    parser.add_argument(
        "--repeats", type=int, default=3, help="in retraining, the injections of each fault"
    )
    parser.add_argument("--k", type=int, nargs="+", default=[4, 8, 16])
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    return parser


main()
