"""apex-replay under other frameworks: the modules sb3, torchrl, minari and pettingzoo.

Each needs the extra of its name, and uses only the public API of apex_replay and its server.
"""
