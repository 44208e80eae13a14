from apex_replay_server.shard.inserts import Insert

__all__ = ["Insert"]
