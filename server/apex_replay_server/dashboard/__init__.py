"""The status page and the metrics: `monitor` works out the figures, and `web` serves them."""
