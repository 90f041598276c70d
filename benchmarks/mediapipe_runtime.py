"""Run a .tflite file with one float input in MediaPipe, which alone has kernels for all its custom operators.

published_models.py starts this as a child process, since MediaPipe's wheel needs older releases of NumPy and protobuf.
Its arguments are the model, a .npy file with the input, the number of outputs, and the .npz file to write them to.
"""

import sys

import numpy as np
from mediapipe.python._framework_bindings import _packet_creator, _packet_getter, calculator_graph

GRAPH = """
input_stream: "x"
node { calculator: "TensorConverterCalculator" input_stream: "MATRIX:x" output_stream: "TENSORS:inputs" }
node { calculator: "TfLiteCustomOpResolverCalculator" output_side_packet: "OP_RESOLVER:resolver" }
node {
  calculator: "InferenceCalculator"
  input_stream: "TENSORS:inputs" input_side_packet: "OP_RESOLVER:resolver" output_stream: "TENSORS:outputs"
  options { [mediapipe.InferenceCalculatorOptions.ext] { model_path: "MODEL" delegate { tflite {} } } }
}
node {
  calculator: "SplitTensorVectorCalculator" input_stream: "outputs" STREAMS
  options { [mediapipe.SplitVectorCalculatorOptions.ext] { RANGES } }
}
"""
OUTPUT_NODE = """
node { calculator: "TensorsToFloatsCalculator" input_stream: "TENSORS:tensor_INDEX" output_stream: "FLOATS:y_INDEX" }
"""


def run(model, x, output_count):
    """Return each output as a flat array."""
    indices = range(output_count)
    streams = " ".join(f'output_stream: "tensor_{index}"' for index in indices)
    ranges = " ".join(f"ranges {{ begin: {index} end: {index + 1} }}" for index in indices)
    text = GRAPH.replace("MODEL", model).replace("STREAMS", streams).replace("RANGES", ranges)
    text += "".join(OUTPUT_NODE.replace("INDEX", str(index)) for index in indices)
    graph = calculator_graph.CalculatorGraph(graph_config=text)
    outputs = {}

    def store(name, packet):
        outputs[name] = np.float32(_packet_getter.get_float_list(packet))

    names = [f"y_{index}" for index in indices]
    for name in names:
        graph.observe_output_stream(name, store)
    graph.start_run()
    graph.add_packet_to_input_stream("x", _packet_creator.create_matrix(x.reshape(-1, 1)).at(0))
    graph.close()
    return [outputs[name] for name in names]


if __name__ == "__main__":
    model, input_path, output_count, output_path = sys.argv[1:]
    np.savez(output_path, *run(model, np.load(input_path), int(output_count)))
