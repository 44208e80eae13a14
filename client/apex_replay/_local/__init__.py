"""A client's parts for a Local. They do in the caller's thread what the others do in their own."""
