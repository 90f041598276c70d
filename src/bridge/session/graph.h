// A .ms model file, verified and parsed into tensors and nodes. Names and constants are not copied: they stay in the
// file's bytes in memory, and training changes the constants there.
#pragma once

#include <string>
#include <tuple>

#include "attributes.h"
#include "session/buffer.h"
#include "session/flat_table.h"
#include "session/ids.h"

namespace bridge {

using Shape = std::vector<int>;

constexpr int kFloat32 = kMSDataTypeNumberTypeFloat32;
constexpr int kInt32 = kMSDataTypeNumberTypeInt32;
constexpr int kConstantNodeType = 0;  // A tensor's node_type when the file holds its value.
constexpr int kNotQuantized = 0;      // A node's quantization when it has none.
constexpr int kWeightQuantized = 4;   // A node's quantization when only its weights are integers.
constexpr int kNoProducer = -1;
constexpr int8_t kNoActivation = 0, kFileRelu = 1, kFileRelu6 = 3;  // Values of an activation type.

inline bool IsOneOf(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

// A tensor as the file describes it. values.h has the tensors that kernels work on.
struct TensorSpec {
  FlatTable table;
  std::string_view name;
  int type;    // An MSDataType.
  int format;  // An MSFormat, such as NHWC.
  Shape dims = {};
  std::string_view data = {};                     // Empty unless the tensor is a constant.
  bool compressed = false;                        // Its data is encoded, or is in another file.
  int producer = kNoProducer;                     // The node that computes it.
  bool borrowed = false;                          // Its data is the caller's memory, and not part of the file.
  std::shared_ptr<const void> shared_owner = {};  // It is set if the data lies in the bytes of another model.

  bool constant() const { return !data.empty(); }
};

struct Node {
  std::string_view name;
  int type;             // The operator's number in the schema.
  std::string_view op;  // The name of `type`, such as "Conv2DFusion".
  FlatTable primitive;  // The file's record of `type` and `attributes`, which the library takes as a whole.
  FlatTable attributes;
  Ids inputs = {}, outputs = {};
  int quantization = kNotQuantized;

  bool Is(std::initializer_list<std::string_view> ops) const { return IsOneOf(op, ops); }
  // Whether it is an element-wise operator that broadcasts its two inputs.
  bool Broadcasts() const {
    return Is({"AddFusion", "SubFusion", "MulFusion", "DivFusion", "RealDiv", "Maximum", "Minimum", "SquaredDifference",
               "Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual"});
  }
  // Throws a Failure whose message names the node, and goes on with `what`.
  [[noreturn]] void Fail(MSStatus status, const std::string &what) const {
    throw Failure(status, std::string(op) + " node '" + std::string(name) + "' " + what);
  }
};

struct Graph {
  // Throws if `file` is not a valid .ms file.
  explicit Graph(Buffer file);

  // Returns those nodes of `order` that are needed to compute the `wanted` tensors, in the same order.
  Ids Ancestors(const Ids &wanted, const Ids &order) const {
    const auto edges_of = [&](uint32_t id) { return std::tie(nodes[id].inputs, nodes[id].outputs); };
    return NeededNodes(order, wanted, tensors.size(), edges_of);
  }

  Buffer bytes;
  std::string version;  // The version of MindSpore Lite that the file names as its writer.
  std::vector<TensorSpec> tensors;
  std::vector<Node> nodes;
  Ids inputs, outputs;
  size_t subgraph_count;  // More than one means that the graph has control flow.
};

// Returns an empty name for an unknown operator.
std::string_view OperatorName(int type);

}  // namespace bridge
