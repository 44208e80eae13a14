from apex_replay_server.storage.contents import Params as Params
