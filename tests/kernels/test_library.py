"""Finding, checking and registering the compiled library. Each test builds a tiny one of its own."""

import os
import shutil
import subprocess
import sys
import warnings
from functools import cache
from pathlib import Path

import jax
import pytest

import jaxens as je
from jaxens.trees import kernels
from jaxens.trees.kernels import library

SOURCES = Path(library.__file__).parent
MAJOR, MINOR = library._jaxlib_ffi_version()
HANDLER = """
#include "export.h"
#include "xla/ffi/api/ffi.h"
namespace ffi = xla::ffi;
static ffi::Error seven(ffi::ResultBuffer<ffi::S32> out) {
  out->typed_data()[0] = 7;
  return ffi::Error::Success();
}
extern "C" JAXENS_EXPORT XLA_FFI_Error* jaxens_seven(XLA_FFI_CallFrame*);
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxens_seven, seven, ffi::Ffi::Bind().Ret<ffi::Buffer<ffi::S32>>());
"""


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """A folder of sources, with nothing built, that the loader takes for its own."""
    folder = tmp_path / "checkout"
    folder.mkdir()
    for name in "library.cc", "export.h":
        shutil.copy(SOURCES / name, folder)
    for name in "JAXENS_KERNELS", "JAXENS_KERNELS_LIBRARY":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(kernels, "__path__", [str(folder)])
    monkeypatch.setattr(library, "_FOLDER", folder)
    monkeypatch.setattr(library, "_library", cache(library._library.__wrapped__))
    monkeypatch.setattr(library, "_warned", False)
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    return folder


@pytest.fixture
def build(checkout, tmp_path):
    if not (compiler := shutil.which("c++")):
        pytest.skip("needs a C++ compiler")

    def build(into=checkout, version=None):
        headers = jax.ffi.include_dir()
        if version:
            headers = tmp_path / "include"
            (headers / "xla/ffi/api").mkdir(parents=True)
            text = "#define XLA_FFI_API_MAJOR {}\n#define XLA_FFI_API_MINOR {}\n".format(*version)
            (headers / "xla/ffi/api/c_api.h").write_text(text)
        into.mkdir(exist_ok=True)
        flags = "-std=c++17", "-shared", "-fPIC", "-fvisibility=hidden", "-isystem", headers
        digest, path = f'-DJAXENS_SOURCE_DIGEST="{library.source_digest()}"', into / library._FILE_NAME
        subprocess.run([compiler, *flags, digest, *checkout.glob("*.cc"), "-o", path], check=True)
        return path

    return build


def the_one_warning():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        library.warn_if_absent()
        library.warn_if_absent()
    (warning,) = caught
    assert not je.kernels_enabled()
    return str(warning.message)


@pytest.mark.core
def test_the_library_that_was_built_for_this_run_is_in_use(monkeypatch):
    """Otherwise the tests of the kernels would compare JAX with itself, or run unsanitized."""
    chosen, by_hand = os.environ.get("JAXENS_KERNELS_LIBRARY"), SOURCES / library._FILE_NAME
    if not chosen and not by_hand.exists():
        pytest.skip("make has built nothing")
    monkeypatch.delenv("JAXENS_KERNELS", raising=False)
    assert je.kernels_enabled(), library._library()
    assert Path(library._library()._name).samefile(chosen or by_hand)


def test_importing_loads_nothing_and_asking_starts_no_back_end():
    script = """
import jax, jaxens
assert jaxens.trees.kernels.library._library.cache_info().misses == 0
jaxens.kernels_enabled()
jax.config.update("jax_num_cpu_devices", 3)
assert len(jax.devices("cpu")) == 3
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=SOURCES.parents[2])


@pytest.mark.core
def test_a_handler_registers_after_the_back_end_has_started(checkout, build):
    (checkout / "seven.cc").write_text(HANDLER)
    build()
    with jax.default_device(jax.devices("cpu")[0]):
        assert library.target("seven") == library.target("seven")
        assert jax.ffi.ffi_call(library.target("seven"), jax.ShapeDtypeStruct((), "int32"))() == 7


def test_the_switch_is_read_at_every_call(build, monkeypatch):
    build()
    for value, enabled in ("1", True), ("0", False), ("", True):
        monkeypatch.setenv("JAXENS_KERNELS", value)
        assert je.kernels_enabled() is enabled
        library.warn_if_absent()


def test_a_checkout_with_no_library_is_told_to_make_one(checkout):
    assert "make kernels" in the_one_warning()
    with pytest.raises(RuntimeError, match="were not built"):
        library.target("grow")


def test_an_install_with_no_library_is_told_to_get_a_compiler(checkout):
    for source in checkout.iterdir():
        source.unlink()
    message = the_one_warning()
    assert "Reinstall" in message and "compiler" in message and "JAXENS_KERNELS=0" in message


def test_no_warning_if_the_kernels_are_turned_off(checkout, monkeypatch):
    monkeypatch.setenv("JAXENS_KERNELS", "0")
    library.warn_if_absent()


def test_no_warning_on_an_accelerator(checkout, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    library.warn_if_absent()


def test_a_damaged_library_is_passed_over(checkout):
    (checkout / library._FILE_NAME).write_text("not a library")
    assert "could not be loaded" in the_one_warning()


@pytest.mark.parametrize("version", [(MAJOR, MINOR + 1), (MAJOR + 1, 0), (MAJOR - 1, MINOR)], ids=str)
def test_a_library_for_another_ffi_is_never_registered(build, version):
    build(version=version)
    assert "need version {}.{} of".format(*version) in the_one_warning()
    with pytest.raises(RuntimeError, match="need version"):
        library.target("ffi_major")


def test_a_library_from_older_headers_is_used(build):
    build(version=(MAJOR, MINOR - 1))
    assert je.kernels_enabled()


@pytest.mark.parametrize("name", ["export.h", "library.cc", "new.cc"])
def test_a_library_older_than_its_sources_is_not_run(checkout, build, name):
    build()
    with (checkout / name).open("a") as source:
        source.write("// A change.\n")
    assert "stale" in the_one_warning()


def test_a_wheel_needs_no_sources(checkout, build):
    path = build()
    for source in set(checkout.iterdir()) - {path}:
        source.unlink()
    assert je.kernels_enabled()


def test_a_chosen_library_wins_then_one_built_by_hand_then_the_installed_one(build, tmp_path, monkeypatch):
    installed = build(tmp_path / "site-packages")
    kernels.__path__.insert(0, str(installed.parent))
    assert library._find() == installed
    by_hand = build()
    assert library._find() == by_hand
    monkeypatch.setenv("JAXENS_KERNELS_LIBRARY", str(tmp_path / "missing.so"))
    assert "missing.so" in the_one_warning()
