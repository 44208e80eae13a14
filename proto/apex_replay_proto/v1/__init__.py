"""Version 1 of the protocol. Of its stubs, `replay_pb2` and `replay_pb2_grpc` are public."""
