import os
import threading

import pytest

from ffm_model.storage import objects, retries
from tests.store_emulator import GCS_ROOT, S3_ROOT, StoreEmulator


@pytest.fixture
def emulator(monkeypatch, tmp_path):
    """Points both schemes at loopback, with constant credentials and no metadata server."""
    server = StoreEmulator()
    for name in list(os.environ):
        if name.startswith(("AWS_", "GOOGLE_")):
            monkeypatch.delenv(name)
    environment = {
        "AWS_ACCESS_KEY_ID": "env-key",
        "AWS_SECRET_ACCESS_KEY": "env-secret",
        "AWS_REGION": "us-west-2",
        "AWS_ENDPOINT_URL": server.url,
        "AWS_CONFIG_FILE": str(tmp_path / "aws-config"),
        "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "aws-credentials"),
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_GCE_CHECK": "true",
        "NO_PROXY": "127.0.0.1",
        "STORAGE_EMULATOR_HOST": server.url,
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(objects, "_access_options", {})
    monkeypatch.setattr(retries, "MIN_BACKOFF_SECONDS", 0.001)
    monkeypatch.setattr(retries, "MAX_BACKOFF_SECONDS", 0.01)
    objects._open_bucket.cache_clear()
    yield server
    objects._open_bucket.cache_clear()
    server.close()


@pytest.fixture(params=[S3_ROOT, GCS_ROOT])
def root(request, emulator):
    return request.param


@pytest.fixture
def stall():
    """Returns a function that blocks a request until the test ends."""
    test_ended = threading.Event()
    yield test_ended.wait
    test_ended.set()


@pytest.fixture
def bucket(tmp_path):
    return f"memory://{tmp_path.name}"
