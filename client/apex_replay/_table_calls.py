"""The calls that change stored items: each is checked, split by shard, and given to a backend."""

import math
import numbers
from typing import Any

import numpy as np

from apex_replay import _other_clients
from apex_replay._backend import Backend
from apex_replay._deadlines import Deadline
from apex_replay._params import ParamsChannel, latest_version
from apex_replay._sampling.updates import Updates
from apex_replay._values.convert import real_array
from apex_replay_core import keys as key_rules
from apex_replay_core import limits
from apex_replay_core.arrays import Ints
from apex_replay_core.errors import InvalidInput
from apex_replay_proto.v1 import replay_pb2 as pb


def update(backend: Backend, keys: Any, td_errors: Any, deadline: Deadline) -> int:
    """Returns how many distinct keys were live."""
    if backend.try_update(keys, td_errors):
        return _count_distinct(keys)
    updates = Updates.checked(keys, td_errors, 0)
    check_shards_of(updates.keys, backend, deadline)
    view = backend.view
    live = 0
    for part in updates.in_requests():
        requests = {
            shard: pb.UpdateRequest(table=backend.table, updates=own.to_proto())
            for shard, own in part.by_shard(range(len(view.shards)), view.most_shards).items()
        }
        live += backend.update(requests, deadline)
    return live


def _count_distinct(keys: Ints) -> int:
    """In a third of the time that `np.unique` takes for a batch."""
    rising = keys.flatten()
    rising.sort()
    return len(rising) - int(np.count_nonzero(rising[1:] == rising[:-1]))


def delete(backend: Backend, keys: Ints, deadline: Deadline, episodes: bool = False) -> int:
    key_rules.check(keys, range(limits.SHARDS))
    check_shards_of(keys, backend, deadline)
    deleted = 0
    for start in range(0, len(keys), limits.REQUEST_ITEMS):
        part = keys[start : start + limits.REQUEST_ITEMS]
        owners = key_rules.shards_of(part)
        requests = {
            shard: pb.DeleteRequest(
                table=backend.table, keys=part[owners == shard].tobytes(), episodes=episodes
            )
            for shard in np.unique(owners).tolist()
        }
        deleted += backend.delete(requests, deadline)
    if deleted:
        _other_clients.discard_batches(backend, deadline, is_cleared=False)
    return deleted


def expire(backend: Backend, field: Any, below: Any, deadline: Deadline) -> int:
    if not isinstance(field, str) or not field.isprintable():
        raise InvalidInput(f'field is {field!r:.60}, but must be a name, such as "extras.version"')
    request = pb.ExpireRequest(table=backend.table, field=field, **_below(below))
    backend.find(deadline)
    deleted = backend.delete({shard.index: request for shard in backend.view.shards}, deadline)
    if deleted:
        _other_clients.discard_batches(backend, deadline, is_cleared=False)
    return deleted


def trim(backend: Backend, deadline: Deadline) -> int:
    backend.describe_all(deadline)
    request = pb.TrimRequest(table=backend.table, shard_sizes=backend.view.shard_sizes())
    return backend.trim(request, deadline)


def clear(backend: Backend, with_params: bool, deadline: Deadline) -> None:
    request = pb.ClearRequest(table=backend.table, params=with_params)
    channels = _params_channels(backend, deadline) if with_params else []
    for channel in channels:
        channel.flush(deadline)  # or params that were published before the clear could follow it
    if with_params:
        backend.describe_all(deadline)
        request.above_version = latest_version(shard.stats for shard in backend.view.shards)
    _other_clients.discard_steps(backend, deadline)
    backend.clear(request, deadline)
    backend.view.schema = None
    _other_clients.discard_batches(backend, deadline, is_cleared=True)
    for channel in channels:
        channel.forget(request.above_version + 1)


def _params_channels(backend: Backend, deadline: Deadline) -> list[ParamsChannel]:
    """Those of this process's clients. A mix publishes only to its first table."""
    others = (guard.backend for guard in _other_clients.clients_of_table(backend, deadline))
    return [other.params for other in others if other.table == backend.table]


def check_shards_of(keys: Ints, backend: Backend, deadline: Deadline) -> None:
    """A client that has been idle may not know yet of the shards that a reshard has added."""
    backend.find(deadline)
    try:
        key_rules.check_or_none(keys, range(backend.view.most_shards))
    except InvalidInput:
        backend.describe_live(deadline)
        key_rules.check_or_none(keys, range(backend.view.most_shards))


def _below(given: Any) -> dict[str, Any]:
    """An integer stays one, as a float would round a version or a time in nanoseconds."""
    number = given
    if not isinstance(given, numbers.Real) and (array := real_array("below", given)).size == 1:
        number = array.item()
    if isinstance(number, int | np.integer):
        if -(2**63) <= (number := int(number)) < 2**64:
            return {"integer" if number < 0 else "unsigned": number}
        return {"real": float(min(max(number, -(10**308)), 10**308))}
    if not isinstance(number, numbers.Real) or math.isnan(number):
        raise InvalidInput(f"below is {given!r:.60}, but must be one number")
    return {"real": float(number)}
