"""How a long call says how far it has got."""

from collections.abc import Callable

# Takes the phase, the fraction of it that is done, and a few figures for a person to read.
Progress = Callable[[str, float, str], object]


def no_progress(phase: str, fraction: float, figures: str) -> None:
    pass
