"""Histograms and rates, which shards keep and the dashboard reads."""
