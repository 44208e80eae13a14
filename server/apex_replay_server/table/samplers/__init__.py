"""The rules by which a draw picks items."""
