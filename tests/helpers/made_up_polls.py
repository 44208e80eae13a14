"""Made-up answers of shards, a second apart, for the tests of what watchers make of them."""

from apex_replay_core.health.history import History, ShardPoll
from apex_replay_proto.v1 import monitor_pb2, replay_pb2
from apex_replay_server.config.settings import TableSettings

NOW_S = 1_800_000_000


def poll(second, inserted=0, sampled=0, era=0, stats=(), shard=(), **seen):
    counts = {"size": 5000, "inserted": inserted, "sampled": sampled, **dict(stats)}
    seen = {"since_insert_s": 0, "since_sample_s": 0.1} | seen
    observation = monitor_pb2.Observation(
        stats=replay_pb2.Stats(next_key=256 * (era + inserted), **counts), **seen
    )
    answer = monitor_pb2.ObserveResponse(time_s=NOW_S + second, **dict(shard))
    return ShardPoll("host:1", answer, observation)


DOWN = ShardPoll.of("host:2", "the connection was refused", "replay")


def watched(polls_at, seconds=70, **options):
    history = History(replay_pb2.TableSettings(**TableSettings(**options).resolved()))
    for second in range(seconds + 1):
        history.add(polls_at(second), NOW_S + second)
    return history
