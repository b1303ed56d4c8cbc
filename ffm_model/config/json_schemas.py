"""Run as a module with a directory, this writes the JSON Schemas of the YAML files there."""

import json
import sys
from pathlib import Path

from ffm_model.config.base import Config
from ffm_model.config.retraining import RetrainingConfig
from ffm_model.config.schema import Schema
from ffm_model.config.settings import TunedConfig


def generate_json_schemas() -> dict[str, str]:
    """Maps each JSON Schema's file name to its text."""
    config_types: dict[str, type[Config]] = {
        "schema": Schema,
        "nightly": RetrainingConfig,
        "settings": TunedConfig,
    }
    return {
        f"{name}.schema.json": json.dumps(config_type.model_json_schema(), indent=2) + "\n"
        for name, config_type in config_types.items()
    }


if __name__ == "__main__":
    for name, text in generate_json_schemas().items():
        Path(sys.argv[1], name).write_text(text)
