"""Upper bounds on the size of a model, which the readers, the compiler and the backends enforce."""

# MindSpore Lite's own bounds.
MAX_FILE_BYTES = 2**31 - 1
MAX_RANK = 8
MAX_TENSOR_BYTES = 2**31 - 1

MAX_TABLES = 1_000_000  # The number of FlatBuffers tables (records) in one model file.
MAX_NODES = MAX_TABLES // 4  # A node and its output tensor take four tables.
MAX_CONFIG_BYTES = 2**26  # The size of a Keras model's JSON config, or of a Hugging Face folder's.
MAX_DECODER_LAYERS = 256  # Of a Hugging Face folder's model.
MAX_WORKBOOK_BYTES = 2**28  # The unpacked size of a workbook, which is loaded whole.
MAX_WORKBOOK_MEMORY_BYTES = 2**30  # The address space of the process that loads it.
MAX_FOURIER_BASIS_ELEMENTS = 2**25  # The numbers in the matrices that compute one Fourier transform.
MAX_C_CONSTANT_ELEMENTS = (
    2**25
)  # The elements of all constants in a C export, whose text then takes up to half a gigabyte.
MAX_REPLAY_BYTES = 2**28  # The samples of a replay memory. `fit` holds them twice while it writes the file.
MAX_TEXT_SAMPLE_BYTES = 2**18  # One line of a language model's samples. Tokenizing takes some hundred times as much.
MAX_TEMPLATE_SECONDS = 5.0  # The CPU time in which a chat template has to render one chat.
MAX_TOKENIZING_MEMORY_BYTES = 320 * 2**20  # What a template and a sample may add to the tokenizer's process.
