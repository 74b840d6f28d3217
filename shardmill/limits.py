"""The largest inputs that Shardmill takes. A message names any limit that an input exceeds.

docs/reference/sources.md lists them for users, and docs/guides/serving.md those of scoring.
"""

MIB = 2**20

COLUMNS = 20_000
RECORD_BYTES = 256 * MIB  # one CSV row, JSON line or TFRecord
CELL_BYTES = 64 * MIB
JSON_OBJECT_BYTES = 16 * MIB  # one object of a JSON file that is not JSON Lines
ARROW_BATCH_BYTES = 1024 * MIB  # one record batch of an Arrow IPC file, as it is stored
WORKBOOK_TEXT_BYTES = 256 * MIB  # the distinct texts of an Excel workbook, which must all be in memory
LIST_LENGTH = 16_000_000  # the values in one cell
IMAGE_PIXELS = 150_000_000  # above a 100-megapixel camera
CLASSES = 100_000
VOCABULARY_TOKENS = 10_000_000
# Without `max_length`, every row is padded to the longest list, so one outlier could swell all shards.
IMPLIED_LIST_LENGTH = 4096

HELD_TABLE_BYTES = 4096 * MIB  # the columns in use of one table, which `load` and `serve` keep in memory
REQUEST_BYTES = 16 * MIB
REQUEST_ROWS = 10_000
REQUEST_SECONDS = 30  # for its body to arrive
ANSWER_PROBABILITIES = 1_000_000  # a request's rows times the model's classes
WAITING_REQUESTS = 512  # that are being received or scored
WAITING_BYTES = 128 * MIB  # of their bodies
