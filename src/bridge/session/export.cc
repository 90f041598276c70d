// Builds the exports of a train session. Each starts from an editable copy of the model file with the current weights.
// An inference export then keeps only the forward pass, folds its constants and simplifies it.
#include "session/export.h"

#include "session/half.h"
#include "session/quantize.h"
#include "session/simplify.h"

namespace bridge {
namespace {

// Returns a copy of the file with the current value of every constant. Most constants are trained in place in the
// file's bytes. Only those that are borrowed or shared, or that were decoded to float32, have to be stored again.
ModelFile CurrentFile(const TrainSession &session) {
  const Graph &graph = session.graph();
  ModelFile file(graph);
  for (size_t id = 0; id < graph.tensors.size(); ++id) {
    const lite::Tensor &tensor = session.values()[id];
    const TensorSpec &spec = graph.tensors[id];
    if (spec.constant() && (spec.borrowed || spec.shared_owner || tensor.data != spec.data.data()))
      file.StoreConstant(id, tensor);
  }
  // Quantized weights were decoded when their kernels were set up.
  for (const auto &node : file.nodes) {
    if (node->quantization == kWeightQuantized) node->quantization = kNotQuantized;
  }
  return file;
}

Ids InputsOf(const std::vector<std::unique_ptr<schema::CNodeT>> &nodes) {
  Ids inputs;
  for (const auto &node : nodes) inputs.insert(inputs.end(), node->inputs.begin(), node->inputs.end());
  return inputs;
}

// Returns the first tensor of that name that the forward pass computes.
uint32_t FindForwardTensor(const TrainSession &session, const std::string &name) {
  const Graph &graph = session.graph();
  for (uint32_t node : session.roles().eval_nodes) {
    for (uint32_t id : graph.nodes[node].outputs) {
      if (graph.tensors[id].name == name) return id;
    }
  }
  throw Failure(kMSStatusLiteParamInvalid, "no node of the forward pass has an output named '" + name + "'");
}

Ids FindOutputs(const TrainSession &session, const Names &names) {
  if (names.empty()) return session.roles().eval_outputs;
  Ids outputs;
  for (const std::string &name : names) outputs.push_back(FindForwardTensor(session, name));
  return outputs;
}

// Runs those of `nodes` that depend only on constants, and stores their results in the file. Returns the other nodes.
Ids FoldConstants(TrainSession &session, ModelFile &file, const Ids &nodes) {
  const Graph &graph = session.graph();
  std::vector<bool> folded(graph.tensors.size());
  Ids constant_nodes;
  Ids remaining;
  Ids results;  // The folded tensors that a remaining node reads.
  for (uint32_t id : nodes) {
    const Node &node = graph.nodes[id];
    const bool reads_only_constants = std::all_of(node.inputs.begin(), node.inputs.end(), [&](uint32_t input) {
      return folded[input] || graph.tensors[input].constant();
    });
    const bool is_output = std::any_of(node.outputs.begin(), node.outputs.end(),
                                       [&](uint32_t output) { return Contains(file.outputs, output); });
    const bool is_random = node.Is({"RandomNormal", "RandomStandardNormal", "UniformReal"});
    if (reads_only_constants && !is_output && !is_random) {
      constant_nodes.push_back(id);
      for (uint32_t output : node.outputs) folded[output] = true;
    } else {
      remaining.push_back(id);
      std::copy_if(node.inputs.begin(), node.inputs.end(), std::back_inserter(results),
                   [&](uint32_t input) { return folded[input]; });
    }
  }
  session.Evaluate(constant_nodes, results);
  for (uint32_t id : results) file.StoreConstant(id, session.values()[id]);
  return remaining;
}

ModelFile InferenceFile(TrainSession &session, const Names &outputs) {
  session.SetUpAllNodes();
  ModelFile file = CurrentFile(session);
  file.outputs = FindOutputs(session, outputs);
  const Ids nodes = session.graph().Ancestors(file.outputs, session.roles().eval_nodes);
  for (uint32_t node : nodes) {
    // The session's graph bypasses the repair nodes (see roles.h), and knows the inferred shapes.
    file.nodes[node]->inputs = session.graph().nodes[node].inputs;
    for (uint32_t id : file.nodes[node]->outputs) file.tensors[id]->dims = ShapeOf(session.values()[id]);
  }
  const Ids remaining = FoldConstants(session, file, nodes);
  file.KeepOnly(remaining);
  Simplify(file);
  return file;
}

template <class T>
void AppendBytes(std::string &bytes, const std::vector<T> &items) {
  bytes.append(reinterpret_cast<const char *>(items.data()), items.size() * sizeof(T));
}

}  // namespace

std::string ExportTraining(const TrainSession &session, bool quantize) {
  ModelFile file = CurrentFile(session);
  if (quantize) {
    // Optimizer moments span too many orders of magnitude for int8, so only the network's own weights are candidates.
    Ids candidates;
    for (uint32_t id : session.roles().eval_nodes) {
      const Ids &inputs = file.nodes[id]->inputs;
      candidates.insert(candidates.end(), inputs.begin(), inputs.end());
    }
    QuantizeWeights(file, candidates);
  }
  return file.Pack();
}

std::string ExportInference(TrainSession &session, bool quantize, const Names &outputs) {
  ModelFile file = InferenceFile(session, outputs);
  if (quantize) QuantizeWeights(file, InputsOf(file.nodes));
  return file.Pack();
}

std::string ExportMicroWeights(TrainSession &session, bool float16, const Names &changeable) {
  const ModelFile file = InferenceFile(session, {});
  for (const std::string &name : changeable) {
    if (std::none_of(file.tensors.begin(), file.tensors.end(),
                     [&](const auto &tensor) { return !tensor->data.empty() && tensor->name == name; })) {
      throw Failure(kMSStatusLiteParamInvalid, "the inference export has no weight named '" + name + "'");
    }
  }
  std::string bytes;
  for (const auto &tensor : file.tensors) {
    if (tensor->data.empty()) continue;
    if (std::count(changeable.begin(), changeable.end(), tensor->name)) AppendBytes(bytes, tensor->dims);
    if (float16 && tensor->data_type == kFloat32) {
      const auto *values = reinterpret_cast<const float *>(tensor->data.data());
      std::vector<uint16_t> halves(tensor->data.size() / sizeof(float));
      std::transform(values, values + halves.size(), halves.begin(), ToHalf);
      AppendBytes(bytes, halves);
    } else {
      AppendBytes(bytes, tensor->data);
    }
  }
  return bytes;
}

}  // namespace bridge
