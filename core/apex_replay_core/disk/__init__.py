"""Former import paths, until their importers have moved to apex_replay_server.storage."""
