"""The documented limits. Input that exceeds one is rejected, never truncated."""

MAX_FIELDS = 1_000
MAX_ROW_BYTES = 4 << 20
MAX_CELL_VALUES = 10_000
MAX_FEATURES = 2**31 - 1
# Over all vocabularies. A token takes 16 bytes of a graph, which can hold 2 GB.
MAX_TOKENS = 125_000_000
MAX_TOKEN_BYTES = 1 << 30
MAX_JOINS = 32
MAX_LAST_VALUES = 1_000
# Over all joins and aggregates. Exporting them takes about three times this much memory.
MAX_TABLE_BYTES = 2 << 30
MAX_SLICES = 10_000
MAX_TOP = 10_000

MAX_REQUEST_BYTES = 16 << 20
MAX_REQUEST_ROWS = 10_000
# Rows times terms, in a request for explanations.
MAX_REQUEST_TERMS = 1_000_000
MAX_BODY_SECONDS = 30
MAX_IDLE_SECONDS = 75
MAX_QUEUED_REQUESTS = 1024
MAX_QUEUED_BYTES = 48 << 20
SHUTDOWN_SECONDS = 5
