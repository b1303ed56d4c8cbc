"""Runs the examples in the README and the manual, and checks that the reference is complete.

A code block's language determines how it is tested:

    sh       Each command is run. It must succeed, unless its comment is `exits with N`.
    console  An `ffm` command is only parsed, as it needs a cloud or never returns. A `curl` command
             goes to the application of the last `ffm serve`, and must return 200, unless its
             comment is `returns N`.
    python   Executed.
    yaml     Validated as a schema, a retraining configuration or Prometheus rules.
    json     Sent to the application as a prediction request.
    text     Not tested.

A block whose first line is `# NAME` is also saved under that file name.
"""

import argparse
import contextlib
import functools
import inspect
import json
import re
import shlex
import shutil
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pydantic_core
import pytest
import yaml
from starlette.testclient import TestClient

import pipelines
from ffm_model.config.retraining import RetrainingConfig
from ffm_model.config.schema import Schema
from pipelines.cli.arguments import make_parser
from pipelines.cli.main import main
from pipelines.runtime.runner import Runner
from tests.helpers import write_csv

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]

# The pages of a sequence run in order, in one directory.
GUIDE_SEQUENCES = [
    ["first-model", "serving", "onnx"],
    ["conversions"],
    ["joins"],
    ["recommendations"],
    ["retraining"],
]
# The other reference pages use the files that these create.
FIRST_REFERENCE_PAGES = [
    ROOT / "README.md",
    DOCS / "schema.md",
    DOCS / "commands.md",
    DOCS / "nightly.md",
]

# In returned objects, the keys of these mappings are data, such as field names or dates.
DATA_KEYED_MAPPINGS = {
    "days",
    "earlier_times",
    "fields",
    "files",
    "history",
    "rejected_by_reason",
    "slices",
    "splits",
    "tables",
    "unknown_keys",
}
# The contents of these are documented as input, or are not a part of the interface.
OPAQUE_VALUES = {"schema", "settings", "profile", "quantiles"}


def get_command_parsers():
    actions = make_parser()._actions
    return next(a for a in actions if isinstance(a, argparse._SubParsersAction)).choices


def get_code_blocks(page):
    """Returns the language and the text of each fenced block."""
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S)


def get_prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def get_code_words(*pages):
    """Returns the identifiers and flags that the pages have in inline code."""
    spans = [span for page in pages for span in re.findall(r"`([^`]+)`", get_prose(page))]
    return set(re.findall(r"[\w-]+", " ".join(spans)))


def split_commands(text):
    """Yields the words and the source of each shell command, which can span several lines."""
    source = ""
    for line in text.replace("\\\n", " ").splitlines():
        source += line.removeprefix("$ ") + "\n"
        try:
            words = shlex.split(source, comments=True)
        except ValueError:  # A quoted argument continues on the next line.
            continue
        if words:
            yield words, source
        source = ""
    assert not source, f"Unclosed quotation in {source}"


def get_expected_status(source, default):
    match = re.search(r"# (?:exits with|returns) (\d+)", source)
    return int(match[1]) if match else default


def collect_keys(value, has_data_keys=False):
    """Yields the keys at every depth of a JSON value, other than those that are data."""
    if isinstance(value, list):
        for element in value:
            yield from collect_keys(element)
    elif isinstance(value, dict) and has_data_keys:
        yield from collect_keys(list(value.values()))
    elif isinstance(value, dict):
        for key, member in value.items():
            yield key
            if key not in OPAQUE_VALUES:
                yield from collect_keys(member, key in DATA_KEYED_MAPPINGS)


class ExampleRunner:
    """Runs code blocks in the current directory, and records the keys that commands return."""

    def __init__(self, monkeypatch, exit_stack):
        self.returned_keys = set()
        self._exit_stack = exit_stack
        self._client = None
        self._model_name = None
        for command in get_command_parsers():
            monkeypatch.setattr(pipelines, command, self._record_keys(getattr(pipelines, command)))

    def run_page(self, page):
        for language, text in get_code_blocks(page):
            file_name = re.match(r"# (\S+)\n", text)
            if file_name:
                Path(file_name[1]).write_text(text)
            if language == "python":
                exec(compile(text, str(page), "exec"), {})
            elif language == "json":
                self._request(f"/v1/models/{self._model_name}:predict", text, expected_status=200)
            elif language == "sh":
                for words, source in split_commands(text):
                    self._run_command(words, source)
            elif language == "console":
                for words, source in split_commands(text):
                    self._run_server_command(words, source)

    def _record_keys(self, function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            result = function(*args, **kwargs)
            # The fallback skips frames. `tune` returns its settings under `best`.
            document = pydantic_core.to_jsonable_python(result, fallback=lambda frame: None)
            if function.__name__ == "tune":
                document["best"] = None
            self.returned_keys.update(collect_keys(document))
            return result

        return wrapper

    def _run_command(self, words, source):
        program, *arguments = words
        if program == "cp":
            shutil.copy(*arguments)
            return
        assert program == "ffm", source
        with contextlib.ExitStack() as stack:
            if ">" in arguments:
                output_file = stack.enter_context(open(arguments[-1], "w"))
                stack.enter_context(contextlib.redirect_stdout(output_file))
                arguments = arguments[:-2]
            assert main(arguments) == get_expected_status(source, default=0), source

    def _run_server_command(self, words, source):
        # The README serves its model without sending it a request.
        if words[:2] == ["ffm", "serve"] and "--name" in words:
            options = make_parser().parse_args(words[1:])
            self._model_name = options.name[0]
            app = pipelines.make_app(options.model, options.name)
            self._client = self._exit_stack.enter_context(TestClient(app))
        elif words[0] == "curl":
            url = next(word for word in words if word.startswith("http://"))
            body = words[words.index("-d") + 1] if "-d" in words else None
            self._request(urlsplit(url).path, body, get_expected_status(source, default=200))

    def _request(self, path, body, expected_status):
        response = self._client.request("POST" if body else "GET", path, content=body)
        assert response.status_code == expected_status, response.text
        if body and expected_status == 200:
            [scores] = response.json().values()
            assert all(0 < score < 1 for score in scores)
        if path == "/metrics":
            manual = "".join(page.read_text() for page in PAGES)
            exported_names = set(re.findall(r"\bffm_\w+", response.text))
            documented_names = set(re.findall(r"\bffm_(?!model\b)\w+", manual))
            assert documented_names <= exported_names


@pytest.fixture
def example_runner(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with contextlib.ExitStack() as exit_stack:
        yield ExampleRunner(monkeypatch, exit_stack)


def get_undocumented_keys(example_runner):
    return example_runner.returned_keys - get_code_words(
        DOCS / "results.md", DOCS / "evaluation.md"
    )


def write_click_log(path, seed):
    rng = np.random.default_rng(seed)
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = [
        {
            "click": int(rng.random() < 0.2 + 0.5 * (user % 2 == item % 2)),
            "ts": f"2027-01-01T{rng.integers(24):02}:00:00",
            "user": f"u{user}",
            "age": rng.integers(18, 80),
            "item": f"i{item}",
            "genres": ["Comedy", "Comedy|Drama", "Drama|Action"][item % 3],
            "price": item + 0.99,
            "url": f"https://shop{item % 4}.example/items/{item}",
        }
        for user, item in rng.integers(10, size=(2000, 2))
    ]
    write_csv(path, rows)


def write_reference_inputs():
    """Writes the files that the reference pages assume. Guides generate their own."""
    log_paths = ["clicks.csv", "new.csv", "logs/2027-01-01/a.csv", "logs/2027-01-02/a.csv"]
    for seed, path in enumerate(log_paths):
        write_click_log(Path(path), seed)
    Path("users.csv").write_text("user,age,ts\nu1,31,2027-01-02\n")
    Path("items.csv").write_text("item,genres,price\ni1,Drama,2\ni2,Comedy,3\n")
    Path("seen.csv").write_text("user,item\nu1,i2\n")
    for path in ("train.ffm", "valid.ffm"):
        Path(path).write_text("1 0:1:1 1:3:0.5\n0 0:2:1 1:3:0.5\n" * 50)


@pytest.mark.slow
@pytest.mark.parametrize("guide_names", GUIDE_SEQUENCES, ids="+".join)
def test_guide_runs_in_an_empty_directory(example_runner, guide_names):
    for name in guide_names:
        example_runner.run_page(DOCS / "guides" / f"{name}.md")
    assert not get_undocumented_keys(example_runner)


@pytest.mark.slow
def test_reference_examples_run(example_runner):
    write_reference_inputs()
    other_pages = sorted(set(DOCS.glob("*.md")) - set(FIRST_REFERENCE_PAGES))
    for page in FIRST_REFERENCE_PAGES + other_pages:
        example_runner.run_page(page)
    assert not get_undocumented_keys(example_runner)


def test_every_guide_is_in_a_sequence():
    tested_names = {name for sequence in GUIDE_SEQUENCES for name in sequence}
    assert tested_names == {page.stem for page in DOCS.glob("guides/*.md")}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_code_blocks_are_valid(page):
    for language, text in get_code_blocks(page):
        assert language in {"sh", "console", "python", "yaml", "json", "text"}
        if language == "yaml":
            keys = yaml.safe_load(text).keys()
            if "store" in keys:
                RetrainingConfig.from_yaml(text.encode(), page.name)
            elif "groups" not in keys:  # Prometheus rules have `groups`.
                Schema.from_yaml(text.encode(), page.name)
        elif language in ("sh", "console"):
            for words, _ in split_commands(text):
                if words[0] == "ffm" and ">" not in words:
                    _, beam_args = make_parser().parse_known_args(words[1:])
                    Runner(beam_args)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", get_prose(page)):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", get_prose(path), re.M)
            anchors = [re.sub(r"[^\w-]", "", text.lower().replace(" ", "-")) for text in headings]
            assert anchor in anchors, f"{target}#{anchor}"


@pytest.mark.parametrize(
    ("json_schema_name", "page_names"),
    [("schema", ["schema", "joins", "data"]), ("nightly", ["nightly"])],
)
def test_every_configuration_key_is_documented(json_schema_name, page_names):
    json_schema = json.loads((ROOT / f"schemas/{json_schema_name}.schema.json").read_text())
    definitions = json_schema["$defs"]
    definitions.pop("Settings", None)  # These are command-line options too.
    keys = set()
    for definition in [json_schema, *definitions.values()]:
        for alternative in [definition, *definition.get("anyOf", ())]:
            keys.update(alternative.get("properties", ()))
    assert keys & {"min_count", "min_day_share"}, "Nested keys were not found."
    assert not keys - get_code_words(*(DOCS / f"{name}.md" for name in page_names))


@pytest.mark.parametrize("command", get_command_parsers())
def test_every_option_is_documented(command):
    pages = [DOCS / f"{name}.md" for name in ("commands", "nightly", "serving")]
    documented_flags = set(re.findall(r"--[\w-]+", "".join(page.read_text() for page in pages)))
    for action in get_command_parsers()[command]._actions:
        if action.option_strings:
            assert documented_flags.intersection(action.option_strings), action.option_strings


@pytest.mark.parametrize("name", [*get_command_parsers(), "make_app", "read_records"])
def test_function_signature_is_documented(name):
    signature = inspect.signature(getattr(pipelines, name))
    parameters = [
        parameter.replace(annotation=inspect.Parameter.empty)
        for parameter in signature.parameters.values()
    ]
    expected = f"`{name}{inspect.Signature(parameters)}`".replace("'", '"')
    assert expected in (DOCS / "python.md").read_text()


def test_estimator_parameters_are_documented():
    section = (DOCS / "python.md").read_text().split("## scikit-learn")[1].split("\n## ")[0]
    for name in pipelines.FFMClassifier().get_params():
        assert f"`{name}`" in section


def test_scheduler_examples_call_retrain_with_a_valid_configuration():
    directory = ROOT / "examples/nightly"
    Schema.load(directory / RetrainingConfig.load(directory / "nightly.yaml").schema_path)
    cron_job = yaml.safe_load((directory / "cronjob.yaml").read_text())
    [container] = cron_job["spec"]["jobTemplate"]["spec"]["template"]["spec"]["containers"]
    crontab_line = (directory / "crontab").read_text().splitlines()[-1]
    for line in (container["args"][0], crontab_line):
        words = shlex.split(line)
        assert make_parser().parse_args(words[words.index("retrain") :]).config.endswith(".yaml")
    assert crontab_line in (DOCS / "guides/retraining.md").read_text()
