"""Tables as NumPy .npz files, read and written a page at a time."""
