"""How a command ends early: by an error or by a signal."""

import contextlib
import signal
from collections.abc import Iterator
from pathlib import Path

import click

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def status_of(error: Exception) -> int | None:
    """None unless the error is one of apex-replay's."""
    import apex_replay as ar  # not before `serve` has taken the signals, as this is slow

    if not isinstance(error, ar.ReplayError):
        return None
    return 2 if isinstance(error, ar.InvalidInput) else 1


def unwind_on_signals(status: int | None = None) -> None:
    """Makes Ctrl-C and SIGTERM run the clean-ups, which a second one cannot cut short.

    The exit status is `status`, or else the shell's for that signal. A command that was started
    with SIGTERM ignored leaves it so: a batch script needs its service for a last snapshot.
    """

    def stop(number: int, _: object) -> None:
        for each in _STOP_SIGNALS:
            signal.signal(each, signal.SIG_IGN)
        raise SystemExit(128 + number if status is None else status)

    signal.signal(signal.SIGINT, stop)  # which a shell ignores, unasked, for a command with &
    if signal.getsignal(signal.SIGTERM) is not signal.SIG_IGN:
        signal.signal(signal.SIGTERM, stop)


@contextlib.contextmanager
def on_disk_error(verb: str, path: Path | None = None) -> Iterator[None]:
    """Ends the command with the reason. It names `path`, or else the file at fault."""
    try:
        yield
    except OSError as error:
        if status_of(error):  # some of ours are OSErrors too
            raise
        where = path or error.filename
        raise click.ClickException(f"cannot {verb} {where}: {error.strerror}") from None
