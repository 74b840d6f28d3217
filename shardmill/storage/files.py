"""Hash, list, copy and write files in the same way on a disk and in an object store.

A write takes effect whole or not at all.
"""

import errno
import hashlib
import io
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import xxhash
from typing_extensions import TypedDict  # pydantic takes no other before Python 3.12

from shardmill.errors import ShardmillError, SpecError
from shardmill.storage.objects.names import is_url
from shardmill.storage.objects.path import ObjectPath
from shardmill.storage.objects.ranged import SMALL_BYTES
from shardmill.storage.objects.requests import PARALLEL_REQUESTS

# A path in the store or of a source, which is on a disk or in a bucket. A plain `Path` is always on a disk.
StorePath = Path | ObjectPath

PARTIAL_SUFFIX = ".partial"
_BUFFER_BYTES, _ARROW_BUFFER_BYTES = 2**19, 2**16
_ARROW_MARK = b"ARROW1"  # ends an Arrow file, and padded to 8 bytes starts it
# The checksums of big uploads by their URL and version, so that `describe_file` need not download them.
_UPLOADED: dict[tuple[str, str], str] = {}
_PLAIN_NAME = re.compile(r"[\w .,+=@-]*", re.ASCII)
# The descriptors behind `plainly_named`, by the device and inode of their folders.
_DESCRIPTORS: dict[tuple[int, int], int] = {}

In = TypeVar("In")
Out = TypeVar("Out")


class FileEntry(TypedDict):
    """A file's size and checksum, as the records of artifacts and published models store them."""

    bytes: int
    xxh3_128: str


def as_path(written: str | os.PathLike[str] | ObjectPath, folder: Path | None = None) -> StorePath:
    """Return the path for a URL or a local name. A relative name is taken as relative to `folder`."""
    if not isinstance(written, ObjectPath) and not is_url(str(written)):
        return (folder or Path()) / Path(written).expanduser()
    try:
        return ObjectPath.parse(str(written))
    except ValueError as error:
        raise SpecError(f"Cannot use this path: {error}.") from None


def require_local(output: Path) -> Path:
    """Return a command's output path, or raise `SpecError` if it was written as a URL.

    `Path` has already made the URL's `//` into `/`, so this looks for a scheme and one slash.
    """
    if re.match(r"[A-Za-z]\w+:/", str(output)):
        raise SpecError("This output must be on a local disk. Write it there, and then upload it.")
    return output


def hash_json(value: Any) -> str:
    """Return a 128-bit hash, in hex, of a value that JSON can hold. The order of keys does not matter."""
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def hash_file(path: StorePath) -> str:
    """Return a 128-bit hash, in hex, of a file's content."""
    with path.open("rb", buffering=0) as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def describe_file(path: StorePath) -> FileEntry:
    """Return a file's size and checksum."""
    known = None
    if isinstance(path, ObjectPath):
        path = path.pin(entry := path.entry())
        known = _UPLOADED.pop((str(path), entry.version), None)
    return {"bytes": path.stat().st_size, "xxh3_128": known or hash_file(path)}


def files_in(folder: StorePath) -> dict[str, StorePath]:
    """Return all files under a folder, by their relative names. There are none if the folder is absent.

    Objects come pinned, so asking for their sizes takes no further request.
    """
    if isinstance(folder, ObjectPath):
        return dict(folder.files())
    return {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}


def matching(folder: StorePath, pattern: str) -> list[StorePath]:
    """Return what a glob matches in a folder, in order of name."""
    return sorted(list[StorePath](folder.glob(pattern)), key=str)


def for_each(place: StorePath, work: Callable[[In], Out], items: Iterable[In]) -> list[Out]:
    """Call `work` on each item, and return the results in order.

    If `place` is in an object store, where each call mostly waits, many run at once.
    """
    if not isinstance(place, ObjectPath):
        return list(map(work, items))
    with ThreadPoolExecutor(PARALLEL_REQUESTS, "shardmill-request") as pool:
        return list(pool.map(work, items))


def remove(path: StorePath) -> None:
    """Delete a file, or a folder with all that it holds. An absent one is no error."""
    if isinstance(path, ObjectPath):
        for_each(path, lambda each: each.unlink(), files_in(path).values() or [path] * path.is_file())
    elif path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def unlinking() -> Iterator[list[StorePath]]:
    """Yield a list, whose files are deleted when the block ends, however it ends.

    Many are deleted at once, because even a disk may take milliseconds to free a file's blocks.
    """
    files: list[StorePath] = []

    def unlink(first: int) -> None:
        for each in files[first::PARALLEL_REQUESTS]:
            each.unlink()

    try:
        yield files
    finally:
        with ThreadPoolExecutor(PARALLEL_REQUESTS, "shardmill-request") as pool:
            list(pool.map(unlink, range(min(len(files), PARALLEL_REQUESTS))))


@contextmanager
def atomically(path: StorePath, last: str | None = None) -> Iterator[Path]:
    """Yield a local path for a new file or folder, which takes the name `path` only if the block succeeds.

    An object store takes a folder file by file. There, the file named `last` is uploaded after the others, so
    its presence shows that the folder is whole.
    """
    if isinstance(path, ObjectPath):
        with _temporary(path) as scratch:
            yield scratch
            files = files_in(scratch) if scratch.is_dir() else {"": scratch}
            for names in (files.keys() - {last}, files.keys() & {last}):
                for_each(path, lambda name: _upload(scratch / name, path / name), names)
        return
    if not (folder := require_local(path).parent).is_dir():
        folder.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{os.urandom(4).hex()}{PARTIAL_SUFFIX}")
    try:
        yield scratch
        scratch.replace(path)
    except BaseException:
        remove(scratch)
        raise


class HashingWriter(io.BufferedWriter):
    """A new local file that keeps the checksum of what is written, so that it need not be read again."""

    def __init__(self, path: Path) -> None:
        super().__init__(io.FileIO(path, "w"), _BUFFER_BYTES)
        self._digest, self._size = xxhash.xxh3_128(), 0

    def write(self, data: Any) -> int:
        self._digest.update(data)
        self._size += (size := super().write(data))
        return size

    def for_arrow(self) -> Any:
        """Return a stream to this file that gathers Arrow's many small writes. Closing it closes the file."""
        import pyarrow as pa

        return pa.BufferedOutputStream(pa.PythonFile(self, "w"), _ARROW_BUFFER_BYTES)

    @property
    def entry(self) -> FileEntry:
        """The size and the checksum of all that has been written."""
        return {"bytes": self._size, "xxh3_128": self._digest.hexdigest()}


@contextmanager
def writing(path: StorePath) -> Iterator[HashingWriter]:
    """Yield an open file, which becomes `path` if the block succeeds."""
    with atomically(path) as scratch, HashingWriter(scratch) as file:
        yield file


def _upload(source: Path, target: ObjectPath) -> None:
    """Upload a file, and remember its checksum if it is big."""
    target.upload(source)
    if source.stat().st_size > SMALL_BYTES:
        _UPLOADED[str(target), target.entry().version] = hash_file(source)


@contextmanager
def _temporary(path: ObjectPath) -> Iterator[Path]:
    """Yield an unused local path with the object's name, and delete whatever is put there afterwards."""
    with tempfile.TemporaryDirectory(prefix="shardmill-") as folder:
        yield Path(folder, path.name)


@contextmanager
def local_copy(path: StorePath) -> Iterator[Path]:
    """Yield a local path to a file or folder, under its own name, for a library that reads only a disk.

    Objects are downloaded for the length of the block. A local path is yielded as it is.
    """
    if not isinstance(path, ObjectPath):
        yield path
        return
    with _temporary(path) as local:
        files = {"": path.pin(entry)} if (entry := path.head()) else path.files() or {"": path}
        # A key may hold `..` or `//`, which on a disk would lead out of the folder.
        names = [name for name in files if ".." not in name.split("/") and not name.startswith("/")]
        for_each(path, lambda name: files[name].download(local / name), names)
        yield local


@contextmanager
def filling(folder: StorePath) -> Iterator[Path]:
    """Yield a local folder to write into: `folder` itself, or one that is uploaded to it at the end."""
    if not isinstance(folder, ObjectPath):
        yield folder
        return
    with atomically(folder) as local:
        local.mkdir()
        yield local


def plainly_named(folder: StorePath) -> str:
    """Return a name for a folder that is safe to give to TensorFlow and Beam. Only this process can use it.

    Both read a path as a glob, with no escape that works for all their calls, and so find nothing in a folder
    such as `data [2024]`. The last folder on the way that has an unusual name is therefore reached through a
    descriptor. That stays open, because a loaded graph may read its files at any time.
    """
    if isinstance(folder, ObjectPath):
        return str(folder)
    way = (folder := folder.absolute(), *folder.parents)
    if not (unusual := next((each for each in way if not _PLAIN_NAME.fullmatch(each.name)), None)):
        return str(folder)
    status = unusual.stat()
    if (key := (status.st_dev, status.st_ino)) not in _DESCRIPTORS:
        _DESCRIPTORS[key] = os.open(unusual, os.O_PATH)
    return str(Path(f"/proc/self/fd/{_DESCRIPTORS[key]}", folder.relative_to(unusual)))


def is_denied(error: BaseException) -> bool:
    """Tell whether an error says that a disk or a bucket does not allow what was asked, such as a write."""
    if isinstance(error, OSError):
        return error.errno in (errno.EACCES, errno.EPERM, errno.EROFS)
    return isinstance(error, ShardmillError) and "access is denied" in str(error)


def open_arrow(path: StorePath) -> Any:
    """Open a file for Arrow's readers, so that only the parts in use are read."""
    import pyarrow as pa

    return pa.PythonFile(path.open("rb"), "r") if isinstance(path, ObjectPath) else pa.memory_map(str(path))


def read_arrow(path: StorePath) -> Any:
    """Return a reader of an Arrow file's batches, in order.

    It takes the file as the stream that lies between its marks. Arrow's reader of files would fetch the
    footer through another thread, which takes longer than reading a small file.
    """
    import pyarrow as pa

    with open_arrow(path) as file:
        content = file.read_buffer()
    # A power cut may leave zeros at a file's end.
    if content[-len(_ARROW_MARK) :].to_pybytes() != _ARROW_MARK:
        raise ShardmillError(f"{path} is damaged. Run `shardmill verify`, and then run again.")
    return pa.ipc.open_stream(content[8:], options=pa.ipc.IpcReadOptions(use_threads=False))


def write_json(path: StorePath, value: Any, indent: int | None = None) -> None:
    """Write a value as JSON, whole or not at all. NaN and infinity raise `ValueError`."""
    with atomically(path) as scratch:
        scratch.write_bytes(json.dumps(value, indent=indent, allow_nan=False).encode())


def read_json(path: StorePath) -> Any:
    """Return the value in a JSON file, or None if the file is absent or is not valid JSON."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None


def link_or_copy(source: StorePath, target: StorePath) -> None:
    """Give `target` the content of `source`, by a hard link where that is possible."""
    if isinstance(source, ObjectPath) and isinstance(target, ObjectPath):
        return target.copy_from(source)
    try:
        os.link(str(source), str(target))
    except OSError:  # some mounted file systems have no hard links
        shutil.copyfile(str(source), str(target))
