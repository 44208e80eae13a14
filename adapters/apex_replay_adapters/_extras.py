"""The error for an adapter whose framework is not installed."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needing(extra: str) -> Iterator[None]:
    """Goes around the imports of a framework."""
    try:
        yield
    except ImportError as error:
        advice = f'this needs the extra {extra!r}: pip install "apex-replay[{extra}]"'
        raise ImportError(f"{error}; {advice}", name=error.name) from error
