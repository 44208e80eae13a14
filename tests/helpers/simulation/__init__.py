"""Writers and readers against simulated shards, on a simulated clock. Start at run.py."""
