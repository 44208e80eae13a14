"""Inserts, samples and updates with nothing but the stubs generated from replay.proto.

It is the pattern for a client in another language; docs/protocol.md says how to run it. It needs a
table that is empty or holds its own items, on any number of shards of one `apex-replay serve`.
Each line that it prints is a drawn item, as JSON.
"""

import json
import random
import struct
import sys

import grpc
import replay_pb2 as pb
import replay_pb2_grpc

ITEMS, BATCH_SIZE, BETA, TIMEOUT_S = 100, 32, 0.4, 30
OPTIONS = [("grpc.max_receive_message_length", 512 << 20), ("grpc.enable_http_proxy", 0)]
SCHEMA = pb.Node(
    kind=pb.Node.DICT,
    children=[  # sorted by name
        pb.Node(name="action", dtype="int64"),
        pb.Node(name="obs", dtype="float32", shape=[2]),
        pb.Node(name="reward", dtype="float32"),
    ],
)
RECORD = struct.Struct("<q2ff")  # those fields back to back, little-endian, with no padding


def pack(code, values):
    return struct.pack(f"<{len(values)}{code}", *values)


def unpack(code, data):
    return [value for (value,) in struct.iter_unpack(f"<{code}", data)]


def dial(host, port):
    return replay_pb2_grpc.ReplayStub(grpc.insecure_channel(f"{host}:{port}", OPTIONS))


def connect(address):
    """A stub for each shard, by index."""
    host, _, port = address.rpartition(":")
    dialled = dial(host, port).Describe(pb.DescribeRequest(), timeout=TIMEOUT_S)
    first_port = int(port) - dialled.shard_index
    return [dial(host, first_port + index) for index in range(dialled.shard_count)]


def insert(shard, items, priorities):
    schema_id = shard.Register(pb.RegisterRequest(schema=SCHEMA), timeout=TIMEOUT_S).schema_id
    records = b"".join(RECORD.pack(action, *obs, reward) for action, obs, reward in items)
    request = pb.InsertRequest(
        schema_id=schema_id,
        blocks=[pb.Block(count=len(items), records=records)],
        priorities=pack("d", priorities),
    )
    (response,) = shard.Insert(iter([request]), timeout=TIMEOUT_S)
    if (outcome := response.WhichOneof("outcome")) != "first_key":
        sys.exit(f"The items were not stored. {outcome}: {getattr(response, outcome)}")


def sample(shards):
    """One batch, from one distribution over all shards."""
    tables = [shard.Describe(pb.DescribeRequest(), timeout=TIMEOUT_S) for shard in shards]
    size, mass = sum(t.stats.size for t in tables), sum(t.stats.mass for t in tables)
    if size < tables[0].settings.min_size:
        sys.exit(f"The table holds {size} items, which is below its min_size.")
    shares = [table.stats.mass / mass for table in tables]
    owners = random.choices(range(len(shards)), shares, k=BATCH_SIZE)
    rows = []
    for index, shard in enumerate(shards):
        request = pb.SampleRequest(counts=[owners.count(index)], plain=True)
        responses = list(shard.Sample(request, timeout=TIMEOUT_S))
        draws = responses[0]  # the later ones hold only more blocks
        if not draws.drawn:
            return sample(shards)  # the table has changed since the plan
        records = b"".join(block.records for response in responses for block in response.blocks)
        columns = unpack("q", draws.keys), unpack("d", draws.masses), RECORD.iter_unpack(records)
        for key, own_mass, (action, *obs, reward) in zip(*columns, strict=True):
            probability = shares[index] * own_mass / draws.stats.mass
            item = {"action": action, "obs": obs, "reward": reward}
            rows.append({"key": key, **item, "probability": probability})
    largest = (size * min(row["probability"] for row in rows)) ** -BETA
    for row in rows:
        row["weight"] = (size * row["probability"]) ** -BETA / largest
    random.shuffle(rows)
    return rows


def update(shards, td_errors):
    """`td_errors` is by key. A key's lowest byte is 1 + the index of its shard."""
    for index, shard in enumerate(shards):
        own = {key: error for key, error in td_errors.items() if key % 256 == 1 + index}
        updates = pb.Updates(keys=pack("q", own.keys()), td_errors=pack("d", own.values()))
        shard.Update(pb.UpdateRequest(updates=updates), timeout=TIMEOUT_S)


def main(address="localhost:50051"):
    shards = connect(address)
    for index, shard in enumerate(shards):  # in order of index, and an even share for each
        steps = range(index, ITEMS, len(shards))
        insert(shard, [(t % 3, (t, -t), t / 4) for t in steps], [1 + t for t in steps])
    rows = sample(shards)
    # A learner's would be reward + discount * V(next_obs) - Q(obs, action).
    update(shards, {row["key"]: row["reward"] - 50 for row in rows})
    for row in rows:
        print(json.dumps(row))


if __name__ == "__main__":
    main(*sys.argv[1:])
