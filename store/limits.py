"""The store's limits. Past one, the answer is a quick refusal."""

KEY_BYTES = 1 << 10
PREFIX_BYTES = 1 << 10  # apart from the key's, so that a key which fits one view fits all
VALUE_BYTES = 64 << 20
MEMORY_BYTES = 1 << 30
RESERVE_BYTES = 256 << 20  # beyond the memory limit, and only for the launcher's own traffic
BARRIER_RANKS = 1 << 24
COUNTER_RANGE = range(-(1 << 63), 1 << 63)
BOX_MESSAGES = 100_000
BOX_UNREAD_SECONDS = 3600.0
REDIS_KEY_SECONDS = 86400
WAIT_SECONDS = 365 * 86400.0
SESSION_SECONDS = 3600.0  # a repeated request is recognised for this long after its connection was lost
