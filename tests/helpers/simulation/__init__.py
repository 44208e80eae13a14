"""Real writers, learners and shards, on a simulated clock, network and disk. Start at run.py."""
