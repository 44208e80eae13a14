"""The status page and the metrics. apex_replay_proto.monitor works out their figures."""
