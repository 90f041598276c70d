#include "session/export.h"

#include "session/half.h"
#include "session/quantize.h"
#include "session/simplify.h"

namespace bridge {
namespace {

// Constants live in the file's bytes, but for those that were borrowed or had to be decoded.
ModelFile CurrentFile(const TrainSession &session) {
  const Graph &graph = session.graph();
  ModelFile file(graph);
  for (size_t id = 0; id < graph.tensors.size(); ++id) {
    const lite::Tensor &tensor = session.values()[id];
    const TensorSpec &spec = graph.tensors[id];
    if (spec.constant() && (spec.borrowed || tensor.data != spec.data.data())) file.Store(id, tensor);
  }
  for (const auto &node : file.nodes) {
    if (node->quantization == kWeightQuantized) node->quantization = 0;
  }
  return file;
}

Ids InputsOf(const std::vector<std::unique_ptr<schema::CNodeT>> &nodes) {
  Ids inputs;
  for (const auto &node : nodes) inputs.insert(inputs.end(), node->inputs.begin(), node->inputs.end());
  return inputs;
}

Ids FindOutputs(const TrainSession &session, const Names &names) {
  Ids found;
  for (const std::string &name : names) {
    const size_t before = found.size();
    for (uint32_t node : session.roles().eval_nodes) {
      for (uint32_t id : session.graph().nodes[node].outputs) {
        if (session.graph().tensors[id].name == name && found.size() == before) found.push_back(id);
      }
    }
    if (found.size() == before)
      throw Failure(kMSStatusLiteParamInvalid, "no node of the forward pass has an output named '" + name + "'");
  }
  return names.empty() ? session.roles().eval_outputs : found;
}

// Moves the nodes that read only constants out of `nodes`, and stores what they compute in the file.
void FoldConstants(TrainSession &session, ModelFile &file, Ids &nodes) {
  const Graph &graph = session.graph();
  std::vector<bool> folded(graph.tensors.size());
  Ids constant_nodes, remaining, results;
  for (uint32_t id : nodes) {
    const Node &node = graph.nodes[id];
    const bool constant = std::all_of(node.inputs.begin(), node.inputs.end(),
                                      [&](uint32_t input) { return folded[input] || graph.tensors[input].constant(); });
    const bool is_output = std::any_of(node.outputs.begin(), node.outputs.end(),
                                       [&](uint32_t output) { return Contains(file.outputs, output); });
    if (constant && !is_output && !node.Is({"RandomNormal", "RandomStandardNormal", "UniformReal"})) {
      constant_nodes.push_back(id);
      for (uint32_t output : node.outputs) folded[output] = true;
    } else {
      remaining.push_back(id);
      std::copy_if(node.inputs.begin(), node.inputs.end(), std::back_inserter(results),
                   [&](uint32_t input) { return folded[input]; });
    }
  }
  session.Evaluate(constant_nodes, results);
  for (uint32_t id : results) file.Store(id, session.values()[id]);
  nodes = remaining;
}

ModelFile InferenceFile(TrainSession &session, const Names &outputs) {
  ModelFile file = CurrentFile(session);
  file.outputs = FindOutputs(session, outputs);
  Ids nodes = session.graph().Ancestors(file.outputs, session.roles().eval_nodes);
  for (uint32_t node : nodes) {
    file.nodes[node]->inputs = session.graph().nodes[node].inputs;
    for (uint32_t id : file.nodes[node]->outputs) file.tensors[id]->dims = ShapeOf(session.values()[id]);
  }
  FoldConstants(session, file, nodes);
  file.Keep(nodes);
  Simplify(file);
  return file;
}

template <class T>
void Append(std::string &bytes, const std::vector<T> &items) {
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
    if (std::count(changeable.begin(), changeable.end(), tensor->name)) Append(bytes, tensor->dims);
    if (float16 && tensor->data_type == kFloat32) {
      const auto *values = reinterpret_cast<const float *>(tensor->data.data());
      std::vector<uint16_t> halves(tensor->data.size() / sizeof(float));
      std::transform(values, values + halves.size(), halves.begin(), ToHalf);
      Append(bytes, halves);
    } else {
      Append(bytes, tensor->data);
    }
  }
  return bytes;
}

}  // namespace bridge
