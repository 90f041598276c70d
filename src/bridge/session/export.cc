// Builds the exports of a train session. Each starts from an editable copy of the model file with the current weights,
// which the library's own code unpacks and serializes. An inference export then keeps only the forward pass, folds its
// constants, and removes and fuses the same nodes as upstream does.
#include "session/export.h"

#include <cmath>
#include <utility>

#include "session/half.h"

namespace bridge {
namespace {

namespace schema = mindspore::schema;
using ModelFile = schema::MetaGraphFields;

std::string_view OperatorOf(const schema::CNodeT &node) { return OperatorName(node.primitive->value.type); }

// Makes the tensor a constant with the value that `source` has now.
void StoreConstant(const lite::Tensor &source, schema::TensorT &tensor) {
  const auto *data = static_cast<const uint8_t *>(source.data);
  if (tensor.data_type != source.type) tensor.quantization.clear();
  tensor.node_type = kConstantNodeType;
  tensor.data_type = source.type;
  tensor.dims = ShapeOf(source);
  tensor.data.assign(data, data + source.Size());
}

// Returns a copy of the file with the current value of every constant. Most constants are trained in place in the
// file's bytes. Only those that are borrowed or shared, or that were decoded to float32, have to be stored again.
ModelFile CurrentFile(const TrainSession &session) {
  const Graph &graph = session.graph();
  ModelFile file;
  const auto *root = static_cast<const schema::MetaGraph *>(FlatTable::Root(graph.bytes.data()).address());
  root->UnPackTo(reinterpret_cast<schema::MetaGraphT *>(&file), nullptr);
  for (size_t id = 0; id < graph.tensors.size(); ++id) {
    const lite::Tensor &tensor = session.values()[id];
    const TensorSpec &spec = graph.tensors[id];
    if (spec.constant() && (spec.borrowed || spec.shared_owner || tensor.data != spec.data.data()))
      StoreConstant(tensor, *file.tensors[id]);
  }
  // Quantized weights were decoded when their kernels were set up.
  for (const auto &node : file.nodes) {
    if (node->quantization == kWeightQuantized) node->quantization = kNotQuantized;
  }
  return file;
}

std::string Serialize(const ModelFile &file) {
  flatbuffers::FlatBufferBuilder builder;
  // Reserve room for the whole file at once, since a builder that grows holds two copies for a moment.
  constexpr size_t kOverheadPerTensor = 256;
  for (const auto &tensor : file.tensors) builder.initial_size += tensor->data.size() + kOverheadPerTensor;
  size_t size = 0;
  const auto &graph = reinterpret_cast<const schema::MetaGraphT &>(file);
  const uint8_t *packed = lite::MetaGraphSerializer::GetMetaGraphPackedBuff(&builder, graph, &size);
  return {reinterpret_cast<const char *>(packed), size};
}

// Drops the nodes and tensors that the outputs do not depend on. The other tensors are renumbered in the order of their
// first use, so all earlier ids become invalid.
void Prune(ModelFile &file) {
  auto tensors = std::exchange(file.tensors, decltype(file.tensors)());
  auto nodes = std::exchange(file.nodes, decltype(file.nodes)());
  Ids new_ids(tensors.size(), kNoTensor);
  const auto renumber = [&](Ids &ids) {
    for (uint32_t &id : ids) {
      if (new_ids[id] == kNoTensor) {
        new_ids[id] = file.tensors.size();
        file.tensors.push_back(std::move(tensors[id]));
      }
      id = new_ids[id];
    }
  };
  const auto edges_of = [&](uint32_t id) { return std::tie(nodes[id]->inputs, nodes[id]->outputs); };
  for (uint32_t id : NeededNodes(IdRange(nodes.size()), file.outputs, tensors.size(), edges_of)) {
    renumber(nodes[id]->inputs);
    renumber(nodes[id]->outputs);
    file.nodes.push_back(std::move(nodes[id]));
  }
  renumber(file.outputs);
  file.inputs = Filter(file.inputs, [&](uint32_t id) { return new_ids[id] != kNoTensor; });
  renumber(file.inputs);
  file.subgraphs.clear();
  file.subgraphs.emplace_back(new schema::SubGraphT{"main", file.inputs, file.outputs, IdRange(file.nodes.size()),
                                                    IdRange(file.tensors.size())});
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

// Runs those of `nodes` that depend only on constants, and puts their results in their place.
void FoldConstants(TrainSession &session, const Ids &nodes, ModelFile &file) {
  const Graph &graph = session.graph();
  std::vector<bool> is_folded(graph.tensors.size());
  const auto varies = [&](uint32_t id) { return !is_folded[id] && !graph.tensors[id].constant(); };
  const auto is_output = [&](uint32_t id) { return Contains(file.outputs, id); };
  Ids folded_nodes;
  Ids results;  // The folded tensors that another node reads.
  for (uint32_t id : nodes) {
    const Node &node = graph.nodes[id];
    const bool is_random = node.Is({"RandomNormal", "RandomStandardNormal", "UniformReal"});
    if (AnyOf(node.inputs, varies) || AnyOf(node.outputs, is_output) || is_random) {
      Append(results, Filter(node.inputs, [&](uint32_t input) { return bool{is_folded[input]}; }));
      continue;
    }
    folded_nodes.push_back(id);
    for (uint32_t output : node.outputs) is_folded[output] = true;
    file.nodes[id]->outputs.clear();
  }
  session.Evaluate(folded_nodes, results);
  for (uint32_t id : results) StoreConstant(session.values()[id], *file.tensors[id]);
}

// Makes every reader of a dropout's result read its input instead.
void BypassDropout(const schema::CNodeT &dropout, ModelFile &file) {
  const uint32_t input = dropout.inputs[0];
  const uint32_t result = dropout.outputs[0];
  for (const auto &node : file.nodes) std::replace(node->inputs.begin(), node->inputs.end(), result, input);
  // An output of the model keeps its name, unless that would rename another output, an input or a constant.
  const bool is_computed = !Contains(file.inputs, input) && file.tensors[input]->data.empty();
  if (Contains(file.outputs, result) && !Contains(file.outputs, input) && is_computed)
    file.tensors[input]->name = file.tensors[result]->name;
  std::replace(file.outputs.begin(), file.outputs.end(), result, input);
}

// Gives a matmul without an activation the bias, the ReLU or the ReLU6 that `reader` applies to its result.
bool TryFuseIntoMatmul(const ModelFile &file, const schema::CNodeT &reader, schema::CNodeT &matmul) {
  auto *options = static_cast<schema::MatMulFusionT *>(matmul.primitive->value.attributes);
  if (OperatorOf(matmul) != "MatMulFusion" || !options || options->activation != kNoActivation) return false;
  if (OperatorOf(reader) == "BiasAdd" && matmul.inputs.size() == 2) {
    const schema::TensorT &bias = *file.tensors[reader.inputs[1]];
    const Shape &dims = file.tensors[reader.inputs[0]]->dims;
    // The bias must be a constant with one value for each column of the result.
    if (bias.data.empty() || dims.empty() || bias.dims != Shape{dims.back()}) return false;
    matmul.inputs.push_back(reader.inputs[1]);
    return true;
  }
  const auto *activation = static_cast<const schema::ActivationT *>(reader.primitive->value.attributes);
  if (OperatorOf(reader) != "Activation" || !activation) return false;
  if (activation->type == kFileRelu || activation->type == kFileRelu6) options->activation = activation->type;
  return options->activation != kNoActivation;
}

// MindSpore writes an embedding as a gather at flattened indices, and a reshape that holds the batch size. A gather at
// the original indices gives the same, and lets the export be resized.
bool TryFuseIntoGather(const ModelFile &file, const std::vector<schema::CNodeT *> &producers,
                       const schema::CNodeT &reader, schema::CNodeT &gather) {
  if (OperatorOf(gather) != "Gather" || gather.inputs.size() != 3 || OperatorOf(reader) != "Reshape") return false;
  const schema::CNodeT *flatten = producers[gather.inputs[1]];
  const schema::TensorT &axis_tensor = *file.tensors[gather.inputs[2]];
  const bool has_axis = axis_tensor.data_type == kInt32 && axis_tensor.data.size() == sizeof(int);
  if (!flatten || OperatorOf(*flatten) != "Reshape" || !has_axis) return false;
  const Shape &index_dims = file.tensors[flatten->inputs[0]]->dims;
  Shape dims = file.tensors[gather.inputs[0]]->dims;
  const int rank = dims.size();
  int axis = *reinterpret_cast<const int *>(axis_tensor.data.data());
  if (axis < 0) axis += rank;
  if (axis < 0 || axis >= rank || index_dims.empty()) return false;
  dims.insert(dims.erase(dims.begin() + axis), index_dims.begin(), index_dims.end());
  if (dims != file.tensors[reader.outputs[0]]->dims) return false;
  gather.inputs[1] = flatten->inputs[0];
  return true;
}

// Fuses nodes into the one before them, which takes over their outputs. It also drops batch norm's training outputs.
void FuseNodes(ModelFile &file) {
  std::vector<int> reader_counts(file.tensors.size());  // Being an output of the model counts as one reader.
  for (uint32_t id : file.outputs) ++reader_counts[id];
  for (const auto &node : file.nodes) {
    for (uint32_t id : node->inputs) ++reader_counts[id];
  }
  std::vector<schema::CNodeT *> producers(file.tensors.size());
  for (const auto &node : file.nodes) {
    schema::CNodeT *producer = producers[node->inputs[0]];
    const bool is_only_reader = producer && reader_counts[node->inputs[0]] == 1;
    if (is_only_reader &&
        (TryFuseIntoMatmul(file, *node, *producer) || TryFuseIntoGather(file, producers, *node, *producer))) {
      producer->outputs = std::exchange(node->outputs, {});
    } else {
      producer = node.get();
    }
    Ids &outputs = producer->outputs;
    const auto is_read = [&](uint32_t id) { return reader_counts[id] > 0; };
    if (OperatorOf(*node) == "FusedBatchNorm" && std::none_of(outputs.begin() + 1, outputs.end(), is_read))
      outputs.resize(1);
    for (uint32_t id : outputs) producers[id] = producer;
  }
}

ModelFile InferenceFile(TrainSession &session, const Names &output_names) {
  session.SetUpAllNodes();
  ModelFile file = CurrentFile(session);
  file.outputs = output_names.empty() ? session.roles().eval_outputs : Ids{};
  for (const std::string &name : output_names) file.outputs.push_back(FindForwardTensor(session, name));
  const Ids nodes = session.graph().Ancestors(file.outputs, session.roles().eval_nodes);
  for (uint32_t node : nodes) {
    // The session's graph bypasses the repair nodes (see roles.h), and knows the inferred shapes.
    file.nodes[node]->inputs = session.graph().nodes[node].inputs;
    for (uint32_t id : file.nodes[node]->outputs) file.tensors[id]->dims = ShapeOf(session.values()[id]);
  }
  FoldConstants(session, nodes, file);
  Prune(file);
  const auto is_dropout = [](const auto &node) { return OperatorOf(*node) == "Dropout"; };
  for (const auto &node : file.nodes) {
    if (is_dropout(node)) BypassDropout(*node, file);
  }
  Prune(file);
  Require(!AnyOf(file.nodes, is_dropout), kMSStatusLiteParamInvalid,
          "a dropout mask cannot be part of an inference export");
  Require(!file.nodes.empty(), kMSStatusLiteParamInvalid, "the chosen outputs need no computation");
  FuseNodes(file);
  Prune(file);
  return file;
}

// Converts a float32 constant to int8, with one scale and zero point from its minimum and maximum, as upstream does.
// It declines if there is a NaN or a huge value, such as that of an attention mask, which fits no useful scale.
bool TryQuantize(schema::TensorT &tensor) {
  constexpr float kMaxMagnitude = 1e9f;
  const auto *begin = reinterpret_cast<const float *>(tensor.data.data());
  const float *end = begin + tensor.data.size() / sizeof(float);
  if (!std::all_of(begin, end, [](float value) { return std::abs(value) < kMaxMagnitude; })) return false;

  auto parameters = std::make_unique<schema::QuantParamT>();
  const auto [lowest, highest] = std::minmax_element(begin, end);
  // The range includes zero, so that zero stays exact.
  parameters->min = std::min(*lowest, 0.f);
  parameters->max = std::max(*highest, 0.f);
  const double range = parameters->max - parameters->min;
  if (range > 0) parameters->scale = range / (INT8_MAX - INT8_MIN);
  parameters->zero_point = std::lround(INT8_MIN - parameters->min / parameters->scale);
  parameters->narrow_range = false;
  parameters->initialized = true;

  std::vector<uint8_t> quantized(end - begin);
  std::transform(begin, end, quantized.begin(), [&](float value) {
    return std::clamp<long>(std::lround(value / parameters->scale) + parameters->zero_point, INT8_MIN, INT8_MAX);
  });
  tensor.data = std::move(quantized);
  tensor.data_type = kMSDataTypeNumberTypeInt8;
  tensor.quantization.clear();
  tensor.quantization.push_back(std::move(parameters));
  return true;
}

// Whether the node's kernel takes quantized weights. Element-wise ones refuse them.
bool TakesQuantizedWeights(const schema::CNodeT &node) {
  return IsOneOf(OperatorOf(node),
                 {"Conv2DFusion", "Conv2dTransposeFusion", "Conv2DBackpropInputFusion", "MatMulFusion",
                  "FullConnection", "Gather", "LSTM", "GRU", "Transpose", "SGD", "ApplyMomentum", "Adam"});
}

// Stores the float32 matrices and filters that `readers` read as int8, unless some node could not take them that way.
void QuantizeWeights(const Ids &readers, ModelFile &file) {
  std::vector<bool> must_stay_float(file.tensors.size()), is_quantized(file.tensors.size());
  for (const auto &node : file.nodes) {
    if (TakesQuantizedWeights(*node)) continue;
    for (uint32_t id : node->inputs) must_stay_float[id] = true;
  }
  for (uint32_t reader : readers) {
    for (uint32_t id : file.nodes[reader]->inputs) {
      schema::TensorT &tensor = *file.tensors[id];
      const bool is_float_weight = !tensor.data.empty() && tensor.data_type == kFloat32 && tensor.dims.size() >= 2;
      if (is_float_weight && !must_stay_float[id]) is_quantized[id] = TryQuantize(tensor);
    }
  }
  for (const auto &node : file.nodes) {
    if (AnyOf(node->inputs, [&](uint32_t id) { return bool{is_quantized[id]}; })) node->quantization = kWeightQuantized;
  }
}

template <class T>
void AppendBytes(std::string &bytes, const std::vector<T> &items) {
  bytes.append(reinterpret_cast<const char *>(items.data()), items.size() * sizeof(T));
}

}  // namespace

// For the two requests that are refused here, upstream reports success and writes something else.
std::string Export(TrainSession &session, MSQuantizationType quantization, bool inference, const Names &outputs) {
  Require(quantization == kMSNO_QUANT || quantization == kMSWEIGHT_QUANT, kMSStatusLiteNotSupport,
          "an export can quantize weights only");
  Require(inference || outputs.empty(), kMSStatusLiteNotSupport, "only an inference export can choose its outputs");
  ModelFile file = inference ? InferenceFile(session, outputs) : CurrentFile(session);
  // Optimizer moments span too many orders of magnitude for int8, so only the network's own weights are candidates.
  if (quantization == kMSWEIGHT_QUANT)
    QuantizeWeights(inference ? IdRange(file.nodes.size()) : session.roles().eval_nodes, file);
  return Serialize(file);
}

std::string ExportMicroWeights(TrainSession &session, bool float16, const Names &changeable) {
  const ModelFile file = InferenceFile(session, {});
  for (const std::string &name : changeable) {
    if (!AnyOf(file.tensors, [&](const auto &tensor) { return !tensor->data.empty() && tensor->name == name; }))
      throw Failure(kMSStatusLiteParamInvalid, "the inference export has no weight named '" + name + "'");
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
