"""The ceilings that clients and servers both enforce. docs/reference.md lists them for users."""

MESSAGE_BYTES = 512 << 20
ITEM_BYTES = 256 << 20
PARAMS_BYTES = 4 << 30
FIELDS = 1024
PARAMS_NODES = 100_000
NEST_DEPTH = 16
DIMENSIONS = 16
NAME_LENGTH = 512
# Items in one insert request, keys in one update, draws in one sample request.
REQUEST_ITEMS = 1 << 20
# One free-form value, as msgpack.
OBJECT_BYTES, OBJECT_DEPTH = 16 << 20, 32
FRAMES_PER_ITEM = 1 << 16
# The items of one block once decoded; and likewise the key frames of one insert request.
DECODED_BYTES = 2 << 30
REMEMBERED_WRITERS = 1 << 16
# The episodes that may still go on, of which a shard remembers so many for a table; and a client.
OPEN_EPISODES, OPEN_EPISODES_OF_CLIENT = 1 << 18, 1 << 16
# Of so many more, a client remembers that they have begun.
BEGUN_EPISODES_OF_CLIENT = 1 << 19
# The steps of a window, after its first and before it.
WINDOW = 10_000
# The steps that the windows of one request cover, and their size once decoded.
WINDOW_STEPS, WINDOW_BYTES = 1 << 22, 4 << 30
CONNECTIONS = 4096
CALLS_PER_CONNECTION = 64
# A shard's shared buffers for readers and for writers, and the size of each. A reader's takes
# memory only as far as it is used, and holds a batch of DreamerV3's, which has 55 MB.
SHARES, SHARE_BYTES = 24, 64 << 20
INSERT_SHARES, INSERT_SHARE_BYTES = 8, 32 << 20
# The size of a buffer for new values, and so of most requests that carry them.
WRITE_SHARE_BYTES = 16 << 20
SHARE_HEADER_BYTES = 64  # with its secret
SHARDS = 255
# Above any float32, and low enough that no sum of masses overflows a float64.
PRIORITY = 1e60
ALPHA = 4.0
PARAMS_WAIT_S = 60.0
# A caller that sends or reads more slowly than this counts as stalled.
SLOWEST_BYTES_PER_S = 1e6
# Params travel in chunks of this size, and items in responses of about this size.
CHUNK_BYTES = 2 << 20
