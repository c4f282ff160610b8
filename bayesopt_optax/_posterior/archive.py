"""An uncompressed NumPy archive of raw byte arrays, with a JSON header that describes them."""

import contextlib
import io
import json
import os
import shutil
import uuid
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

FilePath = str | os.PathLike[str]


def write_archive(path: FilePath, header: Any, arrays: dict[str, np.ndarray]) -> None:
    """Replaces the file atomically. It keeps its permissions, and a symbolic link is followed."""
    target = Path(path).resolve()
    temporary = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
    # NumPy's format has no bfloat16, so it stores bytes.
    entries: dict[str, Any] = {name: x.ravel().view(np.uint8) for name, x in arrays.items()}
    try:
        with temporary.open("wb") as file:
            if target.exists():
                shutil.copymode(target, temporary)
            np.savez(file, header=np.frombuffer(json.dumps(header).encode(), np.uint8), **entries)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


@contextlib.contextmanager
def report_damage(path: FilePath) -> Iterator[None]:
    """Raises a ValueError for any failure in this context, which parses the file at `path`."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # Damage can reach any error path of zipfile, json and NumPy.
        raise ValueError(
            f"'{path}' is truncated or damaged, or was not written by `Posterior.save` or "
            "`Mixture.save`. Copy or save it again. For a Flax or Orbax checkpoint, use "
            "`upgrade_checkpoint`."
        ) from error


class ArchiveReader:
    """Reads entries on demand, and never allocates more for one than the file's size."""

    def __init__(self, file: io.BufferedReader) -> None:
        self._archive = zipfile.ZipFile(file)
        entries = self._archive.infolist()
        if any(entry.compress_type != zipfile.ZIP_STORED for entry in entries):
            raise zipfile.BadZipFile("An entry is compressed.")
        if sum(entry.compress_size for entry in entries) > os.fstat(file.fileno()).st_size:
            raise zipfile.BadZipFile("The entries are larger than the file.")
        self._unread_names = set(self._archive.namelist())

    def read_bytes(self, name: str) -> np.ndarray:
        """Returns the entry `name`, after verifying its checksum. Each can be read only once."""
        self._unread_names.remove(f"{name}.npy")
        content = self._archive.read(f"{name}.npy")
        stream = io.BytesIO(content)
        np.lib.format.read_magic(stream)
        np.lib.format.read_array_header_1_0(stream)
        return np.frombuffer(content, np.uint8, offset=stream.tell())

    def read_header(self) -> Any:
        """Returns the header."""
        return json.loads(self.read_bytes("header").tobytes())
