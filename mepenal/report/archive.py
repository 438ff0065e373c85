"""Named fields as a NumPy archive: each array is a member, and one more holds the rest as JSON."""

import hashlib
import io
import json
import os
import shutil
import tempfile
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np

File = str | os.PathLike[str] | IO[bytes]

#: What zipfile, NumPy and JSON raise on bytes that they cannot read.
UNREADABLE = (
    zipfile.BadZipFile,
    AttributeError,
    EOFError,
    LookupError,
    MemoryError,
    RuntimeError,
    TypeError,
    ValueError,
)


def write(file: File, fields: dict[str, Any]) -> None:
    """Write JSON values and arrays, nested at will. A path is never seen half written."""
    arrays = {name: value for name, value in fields.items() if isinstance(value, np.ndarray)}

    def refer(value: np.ndarray | np.generic) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        arrays[name := f"array_{len(arrays)}"] = value
        return {"$array": name}

    header = json.dumps(
        {name: fields[name] for name in fields if name not in arrays}, default=refer
    )
    members: dict[str, Any] = {"header": np.frombuffer(header.encode(), np.uint8), **arrays}
    members["digest"] = _digest(members)
    if not isinstance(file, str | os.PathLike):
        np.savez(file, **members)
        return
    path = Path(file).expanduser().resolve()
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".mepenal-") as folder:
        draft = Path(folder, "results")
        with draft.open("wb") as stream:
            np.savez(stream, **members)
            stream.flush()
            os.fsync(stream.fileno())
        if path.is_file():
            shutil.copymode(path, draft)
        draft.replace(path)


def contents(file: File) -> bytes:
    """Read a file whole, so that a failure to read it is never taken for damage."""
    if isinstance(file, io.TextIOBase):
        raise TypeError("Open the file in binary mode: open(path, 'rb').")
    if isinstance(file, str | os.PathLike):
        return Path(file).expanduser().read_bytes()
    return file.read()


def unpack(raw: bytes) -> tuple[dict[str, Any], dict[str, Any], bool]:
    """Return the JSON fields, the arrays, and whether all are as `write` left them.

    Bytes that are no such archive raise one of `UNREADABLE`.
    """
    with zipfile.ZipFile(io.BytesIO(raw)) as archive:
        members = archive.infolist()
        # `write` does not compress, so a small file cannot ask for much memory.
        if any(member.compress_type != zipfile.ZIP_STORED for member in members):
            raise ValueError("it is compressed")
        if sum(member.file_size for member in members) > len(raw):
            raise ValueError("it expands beyond its own size")
        # A damaged entry can hide later ones, and zipfile does not read the count at the end.
        if len(members) != int.from_bytes(raw[-12:-10], "little"):
            raise ValueError("its list of arrays is incomplete")
        # NumPy stops where an array says that it ends, which may be before the checksum is met.
        if name := archive.testzip():
            raise ValueError(f"{name} fails its checksum")
        arrays = {
            name.removesuffix(".npy"): np.lib.format.read_array(
                archive.open(name), allow_pickle=False
            )
            for name in archive.namelist()
        }
    intact = np.array_equal(arrays.pop("digest", ()), _digest(arrays))

    def resolve(value: dict[str, Any]) -> Any:
        return arrays.pop(value["$array"]) if value.keys() == {"$array"} else value

    return json.loads(arrays.pop("header").tobytes(), object_hook=resolve), arrays, intact


def _digest(members: dict[str, Any]) -> np.ndarray:
    """Hash the members, as a program that edits one gives the archive new checksums."""
    digest = hashlib.sha256()
    for name, array in sorted(members.items()):
        digest.update(f"{name} {array.dtype.str} {array.shape}".encode())
        digest.update(array.ravel().view(np.uint8))
    return np.frombuffer(digest.digest(), np.uint8)
