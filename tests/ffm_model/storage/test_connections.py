import gzip
import http.server
import json
import os
import threading
from pathlib import Path

import google.auth.credentials
import pytest
from werkzeug.wrappers import Response

from ffm_model.config.errors import MachineError
from ffm_model.storage import connections, files, objects
from pipelines.readers.listing import list_files
from tests.helpers import read_blocks
from tests.store_emulator import GCS_ROOT, S3_ROOT


def get_credential_scopes(emulator):
    """Makes a request through each client, and returns the (key, region, token) that they used."""
    emulator.requests.clear()
    files.write(f"{S3_ROOT}/file", b"data")
    assert files.list_directory(S3_ROOT) == ["file"]
    scopes = set()
    for request in emulator.requests:
        if request.method != "HEAD":
            key, _, region, *_ = request.headers["Authorization"].split("=")[1].split("/")
            scopes.add((key, region, request.headers.get("x-amz-security-token")))
    return scopes


@pytest.mark.parametrize("variable", ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"])
def test_s3_is_configured_by_environment_variables(emulator, monkeypatch, variable):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setenv(variable, emulator.url)
    monkeypatch.setenv("AWS_SESSION_TOKEN", "env-token")
    assert get_credential_scopes(emulator) == {("env-key", "us-west-2", "env-token")}


def test_s3_options_override_the_environment_and_earlier_options(emulator, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", "http://127.0.0.1:1")
    monkeypatch.setenv("AWS_SESSION_TOKEN", "env-token")
    keys = {"s3_access_key_id": "flag-key", "s3_secret_access_key": "flag-secret"}
    location = {"s3_endpoint_url": emulator.url, "s3_region_name": "eu-west-1"}
    objects.set_access_options(keys | location | {"s3_session_token": "flag-token"})
    assert get_credential_scopes(emulator) == {("flag-key", "eu-west-1", "flag-token")}
    objects.set_access_options(keys)
    assert get_credential_scopes(emulator) == {("flag-key", "eu-west-1", None)}


def test_s3_is_configured_by_a_profile(emulator, monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION", "AWS_ENDPOINT_URL"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_PROFILE", "ads")
    Path(os.environ["AWS_CONFIG_FILE"]).write_text(
        "[profile ads]\naws_access_key_id = profile-key\naws_secret_access_key = profile-secret\n"
        f"region = ap-south-1\nendpoint_url = {emulator.url}\n"
    )
    store = objects._open_bucket(S3_ROOT).store
    assert emulator.url in store.config.values()  # Before any request is sent.
    assert get_credential_scopes(emulator) == {("profile-key", "ap-south-1", None)}


def test_s3_asks_for_the_region_of_a_bucket_when_none_is_set(emulator, monkeypatch):
    monkeypatch.delenv("AWS_REGION")

    def report_region(request, serve):
        if request.method == "HEAD":
            return Response(status=403, headers={"x-amz-bucket-region": "eu-north-1"})
        return serve()

    emulator.intercept = report_region
    assert get_credential_scopes(emulator) == {("env-key", "eu-north-1", None)}


def test_s3_without_credentials_raises_unless_it_is_anonymous(emulator, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    emulator.put_objects({"file": b"data"})
    with pytest.raises(MachineError, match="no AWS credentials"):
        files.read(f"{S3_ROOT}/file")
    monkeypatch.setenv("AWS_SKIP_SIGNATURE", "true")
    assert [file.read_head(4) for file in list_files(S3_ROOT)] == [b"data"]
    assert not any("Authorization" in request.headers for request in emulator.requests)


class ConstantCredentials(google.auth.credentials.Credentials):
    def __init__(self, name):
        super().__init__()
        self.name = name

    def refresh(self, request):
        self.token = self.name


@pytest.mark.parametrize(
    ("options", "expected_token"),
    [({}, "default"), ({"impersonate_service_account": "a,b"}, "default-a-b")],
)
def test_gcs_takes_any_credential_type_from_google_auth(
    emulator, monkeypatch, tmp_path, options, expected_token
):
    def impersonate(source, target, scopes, delegates):
        return ConstantCredentials("-".join([source.name, *delegates, target]))

    monkeypatch.setattr(connections, "_GCS_ENDPOINT", emulator.url)
    monkeypatch.setattr("google.auth.default", lambda _: (ConstantCredentials("default"), None))
    monkeypatch.setattr("google.auth.impersonated_credentials.Credentials", impersonate)
    credentials_path = tmp_path / "credentials.json"
    credentials_path.write_text(json.dumps({"type": "external_account"}))
    monkeypatch.delenv("STORAGE_EMULATOR_HOST")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(credentials_path))
    monkeypatch.setenv("SERVICE_ACCOUNT", "not-a-key-file")
    monkeypatch.setenv("AWS_PROFILE", "undefined")
    objects.set_access_options(options)

    files.write(f"{GCS_ROOT}/file", b"data")
    files.move(f"{GCS_ROOT}/file", f"{GCS_ROOT}/moved")
    assert files.read(f"{GCS_ROOT}/moved") == b"data"
    tokens = {request.headers["Authorization"] for request in emulator.requests}
    assert tokens == {f"Bearer {expected_token}"}
    assert os.environ["SERVICE_ACCOUNT"] == "not-a-key-file"


def test_a_gzip_encoded_object_is_read_completely_from_a_mock_of_gcs(monkeypatch):
    stored = gzip.compress(b"y,x\n" + b"1,2\n" * 5000)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            """Unless the client accepts gzip, GCS decompresses the object and ignores the range."""
            body = stored
            accepts_gzip = "gzip" in self.headers.get("Accept-Encoding", "")
            self.send_response(206 if accepts_gzip and "Range" in self.headers else 200)
            if not accepts_gzip:
                body = gzip.decompress(stored)
            elif "Range" in self.headers:
                first, last = map(int, self.headers["Range"][6:].split("-"))
                body = stored[first : last + 1]
                self.send_header("Content-Range", f"bytes {first}-{last}/{len(stored)}")
            self.send_header("Content-Encoding", "gzip" if accepts_gzip else "identity")
            self.send_header("Content-Length", str(len(body if accepts_gzip else stored)))
            self.send_header("Last-Modified", "Mon, 04 Jan 2027 00:00:00 GMT")
            self.send_header("ETag", '"1"')
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"127.0.0.1:{server.server_port}")
        [block] = read_blocks("gs://mock/d.csv", {"label": "y", "fields": {"x": "numeric"}})
        server.shutdown()
    assert len(block.decoded.block) == 5000
