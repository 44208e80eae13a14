"""The apex-replay command."""
