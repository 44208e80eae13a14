"""Which job a shard serves, so that a client never carries on with another's on the same port.

See JOBS in replay.proto. A shard goes by up to three ids:

    run      alike in the shards of one `serve`, and in those that it restarts
    origin   its data directory's, which a snapshot and a reshard keep
    launch   who started it, and from where; or with peers, their list

The launch id says little, so it counts only for a shard that starts with no items, and never for
the clients of a `serve` that had a data directory.

A shard of a rendezvous goes by its announcement's id alone, as the folder says whose job it is. It
uses its origin only to tell whether it has the items that a client knew.
"""

import contextlib
import hashlib
import os

from apex_replay_core.errors import InvalidInput
from apex_replay_core.net.grpc_options import SHARD_COUNT_MARK
from apex_replay_server.config.plan import SCHEDULERS_JOB_VARIABLES, ShardPlan
from apex_replay_server.storage import directory

_ORIGIN_MARK = "origin="


class OtherJob(InvalidInput):
    pass


class Job:
    """Owns a shard's ids. Only the tables' thread uses it."""

    def __init__(self, plan: ShardPlan, stored_origin: str | None) -> None:
        if stored_origin:
            self.origin = stored_origin
        elif plan.service_id:
            self.origin = f"{plan.service_id:016x}"
        else:
            self.origin = directory.new_service()
        self._has_data_dir = plan.data_dir is not None
        self._lasting = [_id_of("origin", self.origin)]
        if plan.service_id:
            self._lasting.append(_id_of("run", plan.service_id))
        launch = _launch_id(plan)
        self._launch: str | None = launch
        # The ids that clients are told. A shard that takes this one's place must have one of them.
        self.ids = self._lasting.copy()
        if plan.peers or not self._has_data_dir:
            self.ids.append(launch)
        self._shard_count = str(plan.shard_count)
        self._announcement_id = plan.announcement_id
        if plan.announcement_id:
            # With the mark, no shard that merely has this one's port accepts the origin.
            self.ids = [plan.announcement_id, _ORIGIN_MARK + self._lasting[0]]

    def note_stored_items(self) -> None:
        """The shard has not started empty, so its launch id no longer counts."""
        self._launch = None

    def check(self, ids: list[str]) -> bool:
        """Refuses a client that knows another job's `ids`, or another number of shards.

        Returns whether the client knew an earlier shard of this job, whose items this one lacks.
        """
        is_after_loss = self._check_job(ids)
        if _contradicts(ids, SHARD_COUNT_MARK, self._shard_count):
            raise OtherJob(f"the service now has a shard count of {self._shard_count}")
        return is_after_loss

    def _check_job(self, ids: list[str]) -> bool:
        if self._announcement_id:
            if self._announcement_id not in ids:
                raise OtherJob(
                    "another job's service, with a rendezvous, has taken the place of this "
                    'client\'s. To use the new service, make a new client of its "file:DIR".'
                )
            return _contradicts(ids, _ORIGIN_MARK, self._lasting[0])
        if any(own in ids for own in self._lasting):
            return False
        if self._launch in ids:
            return True
        has = "another data directory" if self._has_data_dir else "no data directory"
        raise OtherJob(
            f"another job's service, with {has}, has taken the place of this client's. Start "
            "that again on its data directory or snapshot; or if it had none, as the same user in "
            "the same folder. To use the new service, make a new client."
        )


def _contradicts(ids: list[str], mark: str, own: str) -> bool:
    return any(each.startswith(mark) and each != mark + own for each in ids)


def _launch_id(plan: ShardPlan) -> str:
    if plan.peers:
        return _id_of("peers", plan.peers, plan.data_dir)
    user = os.getuid() if hasattr(os, "getuid") else os.environ.get("USERNAME")
    folder = None
    with contextlib.suppress(OSError):  # the working folder has been removed
        folder = os.getcwd()
    return _id_of("launch", user, folder, *map(os.environ.get, SCHEDULERS_JOB_VARIABLES))


def _id_of(*facts: object) -> str:
    return hashlib.blake2b(ascii(facts).encode(), digest_size=8).hexdigest()
