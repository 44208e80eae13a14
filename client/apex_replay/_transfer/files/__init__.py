"""Opens a file of any format as named columns, which are read some rows at a time."""
