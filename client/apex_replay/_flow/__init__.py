"""When a client may go on, and for how long it may wait. No I/O, threads or clock."""
