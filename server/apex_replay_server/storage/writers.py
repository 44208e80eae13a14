from apex_replay_server.storage.contents import Writers as Writers
