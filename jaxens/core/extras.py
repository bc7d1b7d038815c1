"""Optional dependencies."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needing(extra: str, what: str) -> Iterator[None]:
    """Around the imports that an extra provides."""
    try:
        yield
    except ModuleNotFoundError as error:
        message = f'{what} needs {error.name}, from the extra "{extra}": pip install "jaxens[{extra}]"'
        raise ModuleNotFoundError(message, name=error.name) from error
