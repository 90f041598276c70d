"""The largest things that a model may hold. The first three are MindSpore Lite's own bounds."""

MAX_FILE_BYTES = 2**31 - 1
MAX_RANK = 8
MAX_TENSOR_BYTES = 2**31 - 1
MAX_TABLES = 1_000_000
MAX_NODES = MAX_TABLES // 4  # A node and its output take four tables.
MAX_CONFIG_BYTES = 2**26  # Of a Keras model's config.
MAX_C_NUMBERS = 2**25  # In the constants of a C export, whose text then takes up to half a gigabyte.
