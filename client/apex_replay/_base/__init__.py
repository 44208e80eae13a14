"""What the public clients share: opening and closing, and an actor's way of sending steps."""
