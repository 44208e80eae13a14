"""Which step of a table follows which, and the windows that are cut from them."""
