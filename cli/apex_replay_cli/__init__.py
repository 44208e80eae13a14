"""Internal. The apex-replay command is public, but any of this code may change in any release."""

__all__: list[str] = []
