"""Finds the compiled kernels, checks that they may run here, and registers them with XLA on first use."""

import ctypes
import hashlib
import os
import re
import sys
import threading
import warnings
from functools import cache
from pathlib import Path

import jax

from jaxens.core.platforms import target_platform
from jaxens.trees import kernels

_FILE_NAME = "jaxens_kernels.dll" if sys.platform == "win32" else "jaxens_kernels.so"
_FOLDER = Path(__file__).parent
_lock = threading.Lock()
_registered: set[str] = set()
_warned = False


class _UnusableError(Exception):
    """Its message completes "the kernels ..."."""


def kernels_enabled() -> bool:
    """Whether trees on a CPU use the compiled kernels, and not the slower pure JAX code.

    A compiled program keeps the choice that it was compiled with, so set `JAXENS_KERNELS` before the first fit.

    Returns:
        False if the install could not build the kernels, or if the environment has `JAXENS_KERNELS=0`.
    """
    return not _turned_off() and not isinstance(_library(), str)


def target(name: str) -> str:
    """The FFI target for the handler `jaxens_<name>`, which is registered for the CPU on first use."""
    symbol = f"jaxens_{name}"
    library = _library()
    if isinstance(library, str):
        raise RuntimeError(f"jaxens's CPU kernels {library}")
    with _lock:
        if symbol not in _registered:
            jax.ffi.register_ffi_target(symbol, jax.ffi.pycapsule(getattr(library, symbol)), platform="cpu")
            _registered.add(symbol)
    return symbol


def warn_if_absent() -> None:
    """Warn, once in a process, if trees will be slow on this CPU and the user has not chosen that."""
    global _warned
    if _warned or _turned_off():
        return
    reason = _library()
    if not isinstance(reason, str) or target_platform() != "cpu":
        return
    _warned = True
    remedy = "Run `make kernels` in the checkout" if _sources() else "Reinstall jaxens with pip's --no-cache-dir"
    warnings.warn(
        f"jaxens's CPU kernels {reason}, so trees run in pure JAX, several times slower. "
        f"{remedy}, with a C++17 compiler on the PATH; or set JAXENS_KERNELS=0 to silence this",
        stacklevel=2,
    )


def _turned_off() -> bool:
    return os.environ.get("JAXENS_KERNELS") == "0"


@cache
def _library() -> ctypes.CDLL | str:
    """The library, or why there is none."""
    try:
        return _load(_find())
    except _UnusableError as error:
        return str(error)


def _find() -> Path:
    if chosen := os.environ.get("JAXENS_KERNELS_LIBRARY"):
        return Path(chosen).absolute()
    # An editable install leaves its library in site-packages, and adds that folder to the package's path.
    for folder in [str(_FOLDER), *kernels.__path__]:
        if (path := Path(folder, _FILE_NAME)).exists():
            return path
    raise _UnusableError("were not built")


def _load(path: Path) -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(path))
        built_for = library.jaxens_ffi_major(), library.jaxens_ffi_minor()
        library.jaxens_source_digest.restype = ctypes.c_char_p
        offered = _jaxlib_ffi_version()
    except (OSError, AttributeError) as error:
        raise _UnusableError(f"could not be loaded ({error})") from error
    # XLA refuses a handler from newer headers, and then its whole CPU back end fails to start.
    if built_for[0] != offered[0] or built_for > offered:
        needs, has = ("{}.{}".format(*version) for version in (built_for, offered))
        raise _UnusableError(f"in {path} need version {needs} of XLA's FFI, and this jaxlib has {has}")
    if _sources() and library.jaxens_source_digest().decode() != source_digest():
        raise _UnusableError(f"in {path} are stale: their C++ sources have changed")
    return library


def _jaxlib_ffi_version() -> tuple[int, ...]:
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h")
    version = re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header.read_text("utf-8"))
    if len(version) != 2:
        raise _UnusableError(f"found no FFI version in {header}")
    return tuple(map(int, version))


def _sources() -> list[Path]:
    """A checkout has them, and a wheel does not."""
    return sorted([*_FOLDER.glob("[!.]*.cc"), *_FOLDER.glob("[!.]*.h")], key=lambda path: path.name)


def source_digest() -> str:
    """The hash of the sources' hashes. The Makefile and CMakeLists.txt put the same into the library."""
    digests = "".join(hashlib.sha256(path.read_bytes()).hexdigest() for path in _sources())
    return hashlib.sha256(digests.encode()).hexdigest()
