"""The container: a zip of `.npy` arrays, one of which is a JSON header."""

import io
import json
import math
import os
import secrets
import stat
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from jaxens.api.driver import check_budget, read_budget

FORMAT_VERSION = 4
_FORMAT_NAME = "jaxens"
# Deflate cannot shrink data by more.
_MOST_COMPRESSION = 1032


class Refusal(ValueError):
    """A reason not to load a file, other than damage."""


def write(path: str | os.PathLike[str], description: Any, arrays: dict[str, Any]) -> None:
    header = json.dumps({"format": _FORMAT_NAME, "version": FORMAT_VERSION, "model": description}, allow_nan=False)
    with replacing(path) as file:
        np.savez_compressed(file, header=np.frombuffer(header.encode(), np.uint8), **arrays)


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is complete, so that a failure leaves the old one whole."""
    target = Path(os.path.realpath(path))
    _check_writable(path, target)
    unfinished = target.with_name(f".{secrets.token_hex(8)}.unfinished")
    try:
        with unfinished.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.is_file():
            unfinished.chmod(target.stat().st_mode)
        unfinished.replace(target)
    finally:
        unfinished.unlink(missing_ok=True)
    _sync_folder(target.parent)


def _sync_folder(folder: Path) -> None:
    """Until then, a power cut can undo a rename. Windows and some file systems cannot sync a folder."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _check_writable(path: str | os.PathLike[str], target: Path) -> None:
    """Renaming would replace anything, whatever its type and permissions. `target` is where any link leads."""
    if not target.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {target.parent} to save in")
    try:
        mode = os.stat(path).st_mode
    except FileNotFoundError:
        if not os.path.basename(path):
            raise IsADirectoryError(f"give the path of a file, not {os.fspath(path)!r}") from None
    else:
        _require_regular_file(path, mode)
        # The superuser may write anywhere, but a file that nobody may write to is still meant to stay.
        if not (os.access(target, os.W_OK) and mode & (stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH)):
            raise PermissionError(f"save elsewhere, or make {path} writable: it is read-only")
    if not os.access(target.parent, os.W_OK):
        raise PermissionError(f"save elsewhere, or make the folder {target.parent} writable: it is read-only")


def _require_regular_file(path: str | os.PathLike[str], mode: int) -> None:
    if stat.S_ISDIR(mode):
        raise IsADirectoryError(f"give the path of a file: {path} is a directory")
    if not stat.S_ISREG(mode):
        kind = "FIFO" if stat.S_ISFIFO(mode) else "socket" if stat.S_ISSOCK(mode) else "device"
        raise OSError(f"give the path of a regular file: {path} is a {kind}")


@contextmanager
def reading(path: str | os.PathLike[str]) -> Iterator[tuple[Any, Callable[[str], np.ndarray]]]:
    """The model's description, and a reader of arrays by name. Any failure within becomes one clear error."""
    # Neither a bad budget nor a pipe, which might never open, is the fault of a file's contents.
    read_budget()
    _require_regular_file(path, os.stat(path).st_mode)
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                size = sum(member.file_size for member in archive.infolist())
                if size > _MOST_COMPRESSION * os.fstat(file.fileno()).st_size:
                    raise ValueError(f"it claims to hold {size:,} bytes")
                check_budget(size)
                yield _description(archive), partial(_read_array, archive)
        except Refusal as error:
            raise ValueError(f"cannot load {path}: {error}") from None
        except MemoryError:
            raise
        except Exception as error:
            raise ValueError(f"{path} is damaged, or is not a jaxens model: {error}") from error


def _description(archive: zipfile.ZipFile) -> Any:
    header = json.loads(_read_array(archive, "header").tobytes())
    if header["format"] != _FORMAT_NAME or header["version"] < 1:
        raise ValueError("its header names another format")
    if header["version"] > FORMAT_VERSION:
        raise Refusal(
            f"it has format version {header['version']}, which is newer than this release's {FORMAT_VERSION}. "
            "Upgrade jaxens."
        )
    return header["model"]


def _read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    """`np.load` would allocate whatever shape the array claims, and might stop short of the checksum."""
    member = archive.getinfo(f"{name}.npy")
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"the array {name} has an unknown compression")
    with archive.open(member) as stream:
        content = stream.read(member.file_size + 1)
    prelude = io.BytesIO(content)
    np.lib.format.read_magic(prelude)
    shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(prelude)
    if dtype.kind not in "biufc" or math.prod(shape) * dtype.itemsize != len(content) - prelude.tell():
        raise ValueError(f"the array {name} does not hold the {dtype} numbers of shape {shape} that it claims")
    array = np.frombuffer(content, dtype, offset=prelude.tell()).reshape(shape, order="F" if is_fortran else "C")
    return array.astype(dtype.newbyteorder("="), copy=False)
