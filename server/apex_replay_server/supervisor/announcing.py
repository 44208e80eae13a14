"""Claims this server's shards in a rendezvous, announces them there, and withdraws them.

A server writes its claim first, and then reads the others', so of two that start together at least
one sees the other. It asks the writer of each claim that excludes its own whether it still lives.
If none does, it removes their files. Otherwise it withdraws, and soon gives up.
"""

import contextlib
import dataclasses
import logging
import os
import random
import secrets
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from apex_replay_core.errors import InvalidInput, ReplayError, Unavailable
from apex_replay_core.file_system import NEW_PREFIX
from apex_replay_core.net.rendezvous import Announcement, Rendezvous
from apex_replay_server.config import variables
from apex_replay_server.config.settings import ServiceSettings
from apex_replay_server.supervisor import ports

log = logging.getLogger("apex_replay_server")

# Two servers that have both withdrawn try again after random pauses, so that one wins.
_CLAIM_TRIES = 5
_LONGEST_PAUSE_S = 0.4
_ANSWER_S = 3.0  # a server that is silent for longer counts as dead
_WAKE_S = 0.1
_CHECK_EVERY_S = 2.0


class _Taken(InvalidInput):
    pass


class Announcer:
    """Owns this server's file, a port that proves it alive, and a thread for each of the two.

    Only one thread at a time writes the file: the Server's, and from `announce` on, the keeper.
    """

    def __init__(self, folder: Path, service: ServiceSettings, host: str) -> None:
        """Returns once the claim holds. `host` is the one that the shards will listen on."""
        self.rendezvous = Rendezvous(folder)
        host = ports.machine_address() if host in ports.WILDCARDS else host
        self._listener = ports.listen_on_any_port(host)
        self.announcement = Announcement(
            id=secrets.token_hex(8),
            job=variables.scheduler_run(os.environ),
            shard_count=service.shard_count,
            first_shard=service.own_indices.start,
            shards=service.shards,
            host=host,
            presence_port=self._listener.getsockname()[1],
        )
        self._path = folder / self.announcement.file_name
        self._stopping = threading.Event()
        self._threads: list[threading.Thread] = []
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._start_thread(self._tell_id)
            self._claim_with_retries()
            on_failure.pop_all()

    def announce(self, port: int, token: str | None) -> None:
        """For when the shards serve."""
        self.announcement = dataclasses.replace(self.announcement, port=port, token=token or "")
        self._write()
        self._start_thread(self._keep_announced)
        log.info("clients find this service at %s", self.rendezvous)

    def close(self) -> None:
        self._stopping.set()
        for thread in self._threads:
            thread.join()
        self._remove(self.announcement)
        self._listener.close()

    def _start_thread(self, run: Callable[[], None]) -> None:
        thread = threading.Thread(target=run, name="apex-replay rendezvous", daemon=True)
        thread.start()
        self._threads.append(thread)

    def _claim_with_retries(self) -> None:
        for _ in range(_CLAIM_TRIES - 1):
            with contextlib.suppress(_Taken):
                return self._claim()
            time.sleep(random.SystemRandom().uniform(0, _LONGEST_PAUSE_S))
        return self._claim()

    def _claim(self) -> None:
        own = self.announcement
        self._write()
        others = [each for each in self.rendezvous.announcements() if each.id != own.id]
        rivals = list(filter(own.excludes, others))
        with ThreadPoolExecutor(max(len(rivals), 1)) as pool:  # their machines may all be gone
            are_alive = list(pool.map(_is_alive, rivals))
        if any(are_alive):
            self._remove(own)
            raise _Taken(_refusal(self.rendezvous, own, rivals[are_alive.index(True)]))
        for rival in rivals:
            self._remove(rival)

    def _write(self) -> None:
        new = self._path.with_name(NEW_PREFIX + self._path.name)
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with open(new, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                is_private = os.name != "posix" or not os.fstat(file.fileno()).st_mode & 0o077
                file.write(self.announcement.encode())
            new.replace(self._path)
        except OSError as error:
            with contextlib.suppress(OSError):
                new.unlink()
            is_file = isinstance(error, FileExistsError | NotADirectoryError)
            reason = "it must be a folder, not a file" if is_file else error.strerror
            raise (InvalidInput if is_file else Unavailable)(
                f"cannot write to the rendezvous {self.rendezvous.path}: {reason}"
            ) from None
        if self.announcement.token and not is_private:
            log.warning("other users may read the token in %s: its disk has no modes", self._path)

    def _remove(self, announcement: Announcement) -> None:
        with contextlib.suppress(OSError):  # a peer may have been quicker
            (self.rendezvous.path / announcement.file_name).unlink()

    def _tell_id(self) -> None:
        self._listener.settimeout(_WAKE_S)
        while not self._stopping.is_set():
            with contextlib.suppress(OSError), self._listener.accept()[0] as caller:
                caller.sendall(self.announcement.id.encode())

    def _keep_announced(self) -> None:
        """A user may remove the file, and so may a server that got no answer from this one."""
        while not self._stopping.wait(_CHECK_EVERY_S):
            if os.path.exists(self._path) or not os.path.isdir(self.rendezvous.path):
                continue
            try:
                self._claim()
            except _Taken as error:
                log.error("new clients no longer find this service, since %s", error)
                return
            except ReplayError as error:
                log.error("%s", error)


def _is_alive(announcement: Announcement) -> bool:
    """Another program may have the port by now, so this sends nothing, and checks the answer."""
    expected = announcement.id.encode()
    where = (announcement.host, announcement.presence_port)
    try:
        with socket.create_connection(where, _ANSWER_S) as peer, peer.makefile("rb") as answer:
            return answer.read(len(expected)) == expected
    except (OSError, UnicodeError):
        return False


def _refusal(rendezvous: Rendezvous, own: Announcement, rival: Announcement) -> str:
    way_out = "Stop it first, or give each job a folder of its own."
    if rival.shard_count != own.shard_count:
        what = f"a service with a shard count of {rival.shard_count}, not {own.shard_count}"
    elif rival.job != own.job:
        what = f"a service of another job ({rival.job or 'outside the scheduler'})"
        way_out += " All peers must be started by one job."
    elif own.shards < own.shard_count:
        what = f"another shard {own.first_shard}"
        way_out += " Each peer needs a shard_index of its own."
    else:
        what = "another service"
    return (
        f"the rendezvous {rendezvous.path} is in use by {what}, which is running on {rival.host}. "
        + way_out
    )
