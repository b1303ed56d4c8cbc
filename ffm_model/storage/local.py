"""The local file system."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ffm_model.storage.file_system import Entry, FileSystem

# The size that a listing reports for a pipe, a device or a broken link.
_SPECIAL_FILE_SIZE = -1


class LocalFileSystem(FileSystem):
    """Paths without a scheme. A write is atomic because it renames a file in the same directory."""

    def stat(self, path: str) -> Entry | None:
        if not os.path.isfile(path):
            return None
        return Entry(os.path.basename(path), os.path.getsize(path), os.path.getmtime(path))

    def is_directory(self, path: str) -> bool:
        return os.path.isdir(path)

    def exists(self, path: str) -> bool:
        return os.path.exists(path)

    def list_entries(self, directory: str) -> list[Entry]:
        entries = []
        for name in self.list_names(directory):
            path = os.path.join(directory, name)
            if os.path.isdir(path):
                entries.append(Entry(name))
            else:
                entries.append(self.stat(path) or Entry(name, _SPECIAL_FILE_SIZE))
        return entries

    def list_names(self, directory: str) -> list[str]:
        return os.listdir(directory) if os.path.isdir(directory) else []

    def list_files_recursively(self, directory: str) -> list[Entry]:
        paths = filter(Path.is_file, Path(directory).rglob("*"))
        return [Entry(str(path.relative_to(directory))) for path in paths]

    def open(self, path: str, size: int | None = None, etag: str | None = None) -> BinaryIO:
        return open(path, "rb")

    def read(self, path: str) -> bytes:
        return Path(path).read_bytes()

    def write(self, path: str, data: bytes | memoryview) -> None:
        with self.stage_file(path) as staging_path:
            Path(staging_path).write_bytes(data)

    def put_file(self, local_path: str, target: str) -> None:
        shutil.copyfile(local_path, target)

    def make_directory(self, path: str) -> None:
        if os.path.isfile(path):
            raise NotADirectoryError("a file has that name")
        os.makedirs(path, exist_ok=True)

    @contextlib.contextmanager
    def stage_directory(self, directory: str) -> Iterator[str]:
        self.make_directory(directory)
        yield directory

    def remove(self, path: str) -> None:
        if os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path)
        elif os.path.lexists(path):
            os.unlink(path)

    def move(self, source: str, target: str) -> None:
        os.rename(source, target)

    def replace(self, source: str, target: str, backup: str) -> None:
        if self.exists(target) and not self.exists(backup):
            self.move(target, backup)
        self.move(source, target)

    def _copy_file(self, source: str, target: str, target_system: FileSystem, entry: Entry) -> None:
        target_system.put_file(source, target)

    def _get_staging_directory(self, path: str) -> str:
        return os.path.dirname(path)

    def _commit_file(self, staging_path: str, path: str) -> None:
        os.replace(staging_path, path)
