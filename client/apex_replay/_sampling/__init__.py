"""What it takes to draw a batch from any backend: its plan, its weights and its memory. No I/O."""
