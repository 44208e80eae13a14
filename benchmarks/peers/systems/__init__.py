"""One module for each system. Each runs in that system's environment, through worker.py."""
