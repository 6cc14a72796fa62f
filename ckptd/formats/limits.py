"""Bounds the memory and time that parsing a file may take. docs/formats.md lists the limits for users."""

PICKLE_OPCODES = 20_000_000
PICKLE_OBJECTS = 4_000_000
PICKLE_LINE = 4096
# Longer strings and byte strings (NumPy arrays, mostly) are skipped, not loaded.
PICKLE_VALUE_BYTES = 1 << 20
PICKLE_TOTAL_BYTES = 256 << 20
INFLATED_PICKLE_BYTES = 1 << 30
ZIP_DIRECTORY_BYTES = 128 << 20
SAFETENSORS_HEADER_BYTES = 100_000_000
JSON_BYTES = 256 << 20
YAML_BYTES = 64 << 10
MARKER_BYTES = 4096
POINTER_BYTES = 16 << 10
JOURNAL_BYTES = 32 << 20  # ckptd begins a new journal long before that
LOCK_BYTES = 1 << 20
SCORE_LOG_BYTES = 1 << 30
SCORE_LINE_CHARACTERS = 4_000_000
DIMENSIONS = 32
NESTING = 64
# Shared objects multiply the paths through a pickle, so a small file can name very many.
PATHS = 2_000_000
USUAL_NESTING = 16  # a deeper path counts once more for each further level

# Logs of scores. docs/scores.md lists these for users.
EVENT_BLOCK_BYTES = 256 << 10  # a longer record is never held in memory
EVENT_VALUE_BYTES = 4096  # a longer value is no scalar
LOG_TAGS = 5000  # in one file
EVENT_LAUNCHES = 1000  # in one file
LOGS_OF_A_RUN = 1000  # of one run
EVENT_BYTES_IN_A_HURRY = 2 << 20  # of one run, for a command that does not rank
LOG_SCALARS = 20_000_000  # of one run
WANDB_LOG_BYTES = 2 << 30
WANDB_RECORD_BYTES = 16 << 20
WANDB_HEAD_BYTES = 4 << 20  # later changes of a run's config are not read
TRACKER_RUNS = 100_000  # in one store
TRACKER_SETTINGS = 20_000_000  # the parameters and tags in one database
DATABASE_VALUE_BYTES = 1 << 20
DATABASE_WAIT_S = 5.0  # for one query, and for a pause between commits
