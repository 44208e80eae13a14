"""The format of an export: an .npz file with a manifest, written and read a page at a time."""
