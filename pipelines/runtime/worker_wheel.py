"""Builds a wheel of the installed package, for remote workers that do not have it."""

import base64
import hashlib
import zipfile
from importlib import metadata, resources
from pathlib import Path

DISTRIBUTION = "ffm-beam"
_PACKAGES = ("ffm_model", "pipelines")
_WHEEL_METADATA = b"Wheel-Version: 1.0\nGenerator: ffm\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def build_wheel(output_directory: str) -> str:
    """Writes a wheel of the running code, however it was installed, and returns its path.

    An installed package has no setup.py to build from, and may be on no index.
    """
    distribution = metadata.distribution(DISTRIBUTION)
    stem = f"{DISTRIBUTION.replace('-', '_')}-{distribution.version}"
    contents = {}
    for package in _PACKAGES:
        root = Path(str(resources.files(package)))
        for source in sorted(root.rglob("*.py")):
            contents[source.relative_to(root.parent).as_posix()] = source.read_bytes()
    requirements = "".join(f"Requires-Dist: {line}\n" for line in distribution.requires or ())
    header = f"Metadata-Version: 2.1\nName: {DISTRIBUTION}\nVersion: {distribution.version}\n"
    contents[f"{stem}.dist-info/METADATA"] = (header + requirements).encode()
    contents[f"{stem}.dist-info/WHEEL"] = _WHEEL_METADATA
    record_lines = [
        f"{name},sha256={_hash_for_record(data)},{len(data)}\n" for name, data in contents.items()
    ]
    record_lines.append(f"{stem}.dist-info/RECORD,,\n")
    contents[f"{stem}.dist-info/RECORD"] = "".join(record_lines).encode()
    path = Path(output_directory, f"{stem}-py3-none-any.whl")
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as wheel:
        for name, data in contents.items():
            wheel.writestr(name, data)
    return str(path)


def _hash_for_record(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
