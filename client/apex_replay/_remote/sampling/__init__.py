"""Sampling from a service. prefetcher.py decides what to ask for, and driver.py asks."""
