"""Removes items by their keys, by the value of a field, or by their age."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from apex_replay._deadlines import Deadline
from apex_replay._remote.cluster import Cluster
from apex_replay._remote.link import Link
from apex_replay._values.convert import real_array
from apex_replay_core import keys as key_rules
from apex_replay_core import limits
from apex_replay_core.arrays import Ints
from apex_replay_core.errors import InvalidInput
from apex_replay_proto.v1 import replay_pb2 as pb


def delete(cluster: Cluster, keys: Ints, deadline: Deadline) -> int:
    cluster.find(deadline)
    key_rules.check(keys, range(len(cluster.shards)))
    deleted = 0
    for start in range(0, len(keys), limits.REQUEST_ITEMS):
        some = keys[start : start + limits.REQUEST_ITEMS]
        shards = key_rules.shards_of(some)
        requests = {
            link: pb.DeleteRequest(table=cluster.table, keys=own.tobytes())
            for link in cluster.shards
            if len(own := some[shards == link.index])
        }
        deleted += _send(cluster, requests, deadline)
    return deleted


def expire(cluster: Cluster, field: Any, below: Any, deadline: Deadline) -> int:
    if not isinstance(field, str) or not field.isprintable():
        raise InvalidInput(f'field is {field!r:.60}, but must be a name, such as "extras.version"')
    request = pb.ExpireRequest(table=cluster.table, field=field, **_below(below))
    cluster.find(deadline)
    return _send(cluster, dict.fromkeys(cluster.shards, request), deadline)


def trim(cluster: Cluster, deadline: Deadline) -> int:
    cluster.describe_all(deadline)
    request = pb.TrimRequest(table=cluster.table, shard_sizes=cluster.shard_sizes())
    answers = cluster.call_all(
        cluster.shards, lambda link: link.transport.trim(request, deadline.remaining_s()), deadline
    )
    return sum(answer.removed for answer in answers)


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


def _send(
    cluster: Cluster,
    requests: Mapping[Link, pb.DeleteRequest | pb.ExpireRequest],
    deadline: Deadline,
) -> int:
    cluster.wait_for_all(requests, deadline)
    answers = cluster.call_all(
        requests,
        lambda link: link.transport.delete(requests[link], deadline.remaining_s()),
        deadline,
    )
    return sum(answer.deleted for answer in answers)
