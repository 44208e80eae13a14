"""Turns the columns of an import's files into pages of items that all have the same fields."""
