"""Builds every job for Dataflow without submitting it, and prints a description of each.

It runs in its own process, which exits at the first attempt to use the network.
"""

import contextlib
import json
import os
import sys
import traceback


class JobBuilt(Exception):
    """Ends a command once its job has been built."""


def forbid_network(event, _):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname"):
        traceback.print_stack()
        os._exit(9)


def build_jobs(schema, data, model, output, retraining_config, beam_args):
    from apache_beam.runners.dataflow.dataflow_runner import DataflowRunner

    from pipelines import compare, predict, preprocess, recommend, retrain
    from pipelines.preprocessing import commands
    from pipelines.runtime.jobs import JobLauncher
    from pipelines.runtime.runner import Runner
    from pipelines.scoring import files as scoring
    from pipelines.scoring import measuring

    descriptions = []
    translate_pipeline = DataflowRunner.run_pipeline
    run_locally = JobLauncher.run
    open_files = commands.open_files

    def translate_and_describe(runner, pipeline, options):
        result = translate_pipeline(runner, pipeline, options)
        [environment] = runner.proto_pipeline.components.environments.values()
        account = options.get_all_options()["impersonate_service_account"]
        assert account not in str(result.job.proto)
        descriptions.append(
            {
                "name": result.job.proto.name,
                "dependencies": str(environment.dependencies),
                "graph_bytes": runner.proto_pipeline.ByteSize(),
                "impersonated_account": account,
            }
        )
        return result

    def build_job(name, build):
        with Runner(beam_args).run_pipeline(name) as pipeline:
            build(pipeline)

    def build_and_run_locally(jobs, name, build, result_type):
        build_job(name, build)
        return run_locally(jobs, name, build, result_type)

    def build_and_stop(jobs, name, build, result_type):
        build_job(name, build)
        raise JobBuilt

    def open_many_files(*args):
        return open_files(*args[:3]) * 100_000

    DataflowRunner.run_pipeline = translate_and_describe
    # Each retraining job needs the results of the previous one.
    JobLauncher.run = build_and_run_locally
    retrain(retraining_config, "2027-01-04")

    JobLauncher.run = build_and_stop
    commands.open_files = scoring.open_sources = open_many_files
    commands.check_first_rows = measuring.check_first_rows = lambda *_: None
    for run_command in (
        lambda: preprocess(schema, data, output),
        lambda: predict(model, data, f"{output}/scores.csv"),
        lambda: compare(model, model, data, group="user"),
        lambda: recommend(model, data, data, f"{output}/top.csv"),
    ):
        with contextlib.suppress(JobBuilt):
            run_command()
    return descriptions


if __name__ == "__main__":
    sys.addaudithook(forbid_network)
    print(json.dumps(build_jobs(**json.loads(sys.argv[1]))), flush=True)
    os._exit(0)
