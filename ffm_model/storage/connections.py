"""Resolves a bucket's endpoint, region and credentials once, for both obstore and botocore."""

import contextlib
import datetime
import functools
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import botocore
import botocore.exceptions
import google.auth
import obstore.store

from ffm_model.storage import retries
from ffm_model.storage.buckets import TRANSIENT_STATUSES, Bucket, RemoteBucket, call_with_retries
from ffm_model.storage.file_system import MAX_CONCURRENT_REQUESTS

_GCS_ENDPOINT = "https://storage.googleapis.com"
_GCS_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
# obstore parses these as keys even when it has a credential provider, and fails on anything else.
_OBSTORE_KEY_VARIABLES = (
    "SERVICE_ACCOUNT",
    "GOOGLE_SERVICE_ACCOUNT",
    "GOOGLE_SERVICE_ACCOUNT_PATH",
    "GOOGLE_SERVICE_ACCOUNT_KEY",
)
_DEFAULT_S3_REGION = "us-east-1"
# obstore asks again 5 minutes before this ends. botocore's keys last at least 10 minutes.
_S3_CREDENTIAL_TTL = datetime.timedelta(minutes=6)

_environment_lock = threading.Lock()


@functools.cache
def connect_memory(name: str) -> Bucket:
    """Returns a bucket that exists only in this process."""
    store = obstore.store.MemoryStore()
    return Bucket(store, store)


def connect_s3(name: str, options: Mapping[str, str]) -> Bucket:
    """Connects with Beam's `s3_*` options, or else with botocore's configuration chain."""
    session = _create_session()
    is_anonymous = _is_enabled("AWS_SKIP_SIGNATURE") and "s3_access_key_id" not in options
    if not is_anonymous:
        _configure_s3_credentials(session, options)
    region = (
        options.get("s3_region_name")
        or os.environ.get("AWS_REGION")
        or session.get_config_variable("region")
    )
    if not region:
        probe_client = _create_s3_client(session, name, options, _DEFAULT_S3_REGION, is_anonymous)
        region = _discover_region(probe_client, name)
    client = _create_s3_client(session, name, options, region, is_anonymous)

    def get_credentials() -> Any:
        credentials = call_with_retries(session.get_credentials().get_frozen_credentials)
        return {
            "access_key_id": credentials.access_key,
            "secret_access_key": credentials.secret_key,
            "token": credentials.token,
            "expires_at": datetime.datetime.now(datetime.UTC) + _S3_CREDENTIAL_TTL,
        }

    endpoint = client.meta.endpoint_url
    if _is_enabled("AWS_VIRTUAL_HOSTED_STYLE_REQUEST"):
        endpoint = endpoint.replace("://", f"://{name}.", 1)
    client_options: dict[str, Any] = {"allow_http": endpoint.startswith("http://")}
    if ca_bundle := session.get_config_variable("ca_bundle"):
        client_options["root_certificate"] = Path(ca_bundle).read_bytes()
    # Of obstore's endpoint settings, only this one overrides every environment variable.
    config = {"aws_endpoint_url_s3": endpoint, "region": region, "skip_signature": is_anonymous}
    create_store = functools.partial(
        obstore.store.S3Store, name, credential_provider=get_credentials, **config
    )
    return RemoteBucket(name, client, *_create_stores(create_store, client_options))


def connect_gcs(name: str, options: Mapping[str, str]) -> Bucket:
    """Connects to `STORAGE_EMULATOR_HOST`, or else with application default credentials."""
    if emulator_host := os.environ.get("STORAGE_EMULATOR_HOST", "").rstrip("/"):
        endpoint = emulator_host if "://" in emulator_host else f"http://{emulator_host}"
        get_token = _get_emulator_token
    else:
        endpoint = _GCS_ENDPOINT
        get_token = _create_token_provider(options.get("impersonate_service_account"))

    def authorize_request(request: Any, **_: Any) -> None:
        request.headers["Authorization"] = f"Bearer {get_token()['token']}"

    # No AWS profile applies to GCS. Each value is (config key, variable, default, converter).
    session = _create_session(
        profile=(None, None, None, None),
        config_file=(None, None, os.devnull, None),
        credentials_file=(None, None, os.devnull, None),
        ca_bundle=(None, None, None, None),
    )
    client = _create_client(
        session,
        endpoint,
        region_name="auto",
        signature_version=botocore.UNSIGNED,
        s3={"addressing_style": "path"},
        use_dualstack_endpoint=False,
        use_fips_endpoint=False,
    )
    client.meta.events.register("before-send.s3", authorize_request)
    client_options = {
        "allow_http": endpoint.startswith("http://"),
        # Otherwise GCS decompresses a gzip-encoded object, and ignores ranges.
        "default_headers": {"Accept-Encoding": "gzip"},
    }
    create_store = functools.partial(
        obstore.store.GCSStore, name, credential_provider=get_token, base_url=endpoint
    )
    with _hide_variables(_OBSTORE_KEY_VARIABLES):
        return RemoteBucket(name, client, *_create_stores(create_store, client_options))


def _configure_s3_credentials(session: Any, options: Mapping[str, str]) -> None:
    access_key = options.get("s3_access_key_id")
    secret_key = options.get("s3_secret_access_key")
    token = options.get("s3_session_token")
    if bool(access_key) != bool(secret_key):
        raise ValueError("--s3_access_key_id and --s3_secret_access_key must be given together")
    if access_key:
        session.set_credentials(access_key, secret_key, token)
    elif not (credentials := session.get_credentials()):
        raise ValueError(
            "no AWS credentials were found. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
            "AWS_PROFILE. For a public bucket, set AWS_SKIP_SIGNATURE=true"
        )
    elif token:
        session.set_credentials(credentials.access_key, credentials.secret_key, token)


def _create_s3_client(
    session: Any, bucket_name: str, options: Mapping[str, str], region: str, is_anonymous: bool
) -> Any:
    # If none of these is set, botocore takes the profile's endpoint or else the region's.
    endpoint = (
        options.get("s3_endpoint_url")
        or os.environ.get("AWS_ENDPOINT_URL_S3")
        or os.environ.get("AWS_ENDPOINT_URL")
        or os.environ.get("AWS_ENDPOINT")
        or None
    )
    addressing_style = "path"
    if _is_enabled("AWS_VIRTUAL_HOSTED_STYLE_REQUEST"):
        addressing_style = "virtual"
        if endpoint:  # botocore adds the bucket to the host name.
            endpoint = endpoint.replace(f"://{bucket_name}.", "://", 1)
    client = _create_client(
        session,
        endpoint,
        region_name=region,
        signature_version=botocore.UNSIGNED if is_anonymous else "s3v4",
        s3={"addressing_style": addressing_style},
    )
    if _is_enabled("AWS_REQUEST_PAYER"):
        client.meta.events.register("before-sign.s3", _accept_request_charges)
    return client


def _accept_request_charges(request: Any, **_: Any) -> None:
    request.headers["x-amz-request-payer"] = "requester"


def _discover_region(client: Any, bucket_name: str) -> str:
    """Returns the region that S3 reports for a bucket, which it does even on a denied request."""
    try:
        response = call_with_retries(lambda: client.head_bucket(Bucket=bucket_name))
    except botocore.exceptions.ClientError as error:
        response = error.response
        if response["ResponseMetadata"]["HTTPStatusCode"] in TRANSIENT_STATUSES:
            raise
    headers = response["ResponseMetadata"]["HTTPHeaders"]
    return headers.get("x-amz-bucket-region", _DEFAULT_S3_REGION)


def _get_emulator_token() -> Any:
    """Without a provider, obstore would ask the metadata server for a token on every write."""
    return {"token": "emulator", "expires_at": None}


def _create_token_provider(impersonation_chain: str | None) -> Callable[[], Any]:
    """Uses google-auth, since obstore supports only two types of application default credential."""
    from google.auth import impersonated_credentials
    from google.auth.transport.requests import Request

    credentials, _ = google.auth.default(_GCS_SCOPES)
    if impersonation_chain:
        *delegates, target = impersonation_chain.split(",")
        credentials = impersonated_credentials.Credentials(
            credentials, target, _GCS_SCOPES, delegates
        )
    refresh_lock = threading.Lock()

    def get_token() -> dict[str, Any]:
        with refresh_lock:
            if not credentials.valid:
                call_with_retries(lambda: credentials.refresh(Request()))
            expiry = credentials.expiry
            expires_at = expiry.replace(tzinfo=datetime.UTC) if expiry else None
            return {"token": credentials.token, "expires_at": expires_at}

    return get_token


def _create_session(**session_variables: Any) -> Any:
    from botocore.session import Session  # Deferred, so that local runs do not pay for it.

    return Session(session_variables)


def _create_client(session: Any, endpoint: str | None, **settings: Any) -> Any:
    from botocore.config import Config

    config = Config(
        connect_timeout=retries.READ_TIMEOUT_SECONDS,
        read_timeout=retries.READ_TIMEOUT_SECONDS,
        max_pool_connections=MAX_CONCURRENT_REQUESTS,
        retries={"total_max_attempts": 1},  # `call_with_retries` limits time instead of attempts.
        **settings,
    )
    return session.create_client("s3", endpoint_url=endpoint, config=config)


def _create_stores(create_store: Callable[..., Any], client_options: dict[str, Any]) -> list[Any]:
    """Returns a bucket's `store` and `upload_store`."""
    retry_config = {
        "max_retries": 10_000,  # Only `retry_timeout` ends the retries.
        "retry_timeout": datetime.timedelta(seconds=retries.RETRY_SECONDS),
        "backoff": {
            "init_backoff": datetime.timedelta(seconds=retries.MIN_BACKOFF_SECONDS),
            "max_backoff": datetime.timedelta(seconds=retries.MAX_BACKOFF_SECONDS),
        },
    }
    stores = []
    for seconds in (retries.READ_TIMEOUT_SECONDS, retries.UPLOAD_TIMEOUT_SECONDS):
        # `timeout` covers a whole request, and its default is too short for a large object.
        timeouts = {"timeout": "1h", "read_timeout": datetime.timedelta(seconds=seconds)}
        stores.append(
            create_store(client_options=client_options | timeouts, retry_config=retry_config)
        )
    return stores


def _is_enabled(variable: str) -> bool:
    """Reads a boolean environment variable, with the spellings that obstore accepts."""
    return os.environ.get(variable, "").lower() in ("1", "true", "on", "yes", "y", "requester")


@contextlib.contextmanager
def _hide_variables(names: tuple[str, ...]) -> Iterator[None]:
    with _environment_lock:
        hidden = {name: os.environ.pop(name) for name in names if name in os.environ}
        try:
            yield
        finally:
            os.environ.update(hidden)
