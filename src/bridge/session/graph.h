// A verified .ms file. Constants stay in the file's bytes, and training changes them there.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "attributes.h"
#include "session/buffer.h"
#include "session/flat_table.h"

namespace bridge {

using Ids = std::vector<uint32_t>;  // Positions in Graph::tensors or Graph::nodes.
using Shape = std::vector<int>;

constexpr int kFloat32 = kMSDataTypeNumberTypeFloat32, kInt32 = kMSDataTypeNumberTypeInt32;
constexpr int kConstantNodeType = 0;  // A tensor's node_type when the file holds its value.
constexpr int kWeightQuantized = 4;   // A node's quantization when only its weights are integers.
constexpr int kNoProducer = -1;

struct TensorSpec {
  FlatTable table;
  std::string name;
  int type, format;
  Shape dims;
  std::string_view data;
  bool compressed;
  int producer = kNoProducer;
  bool borrowed = false;  // Its data is the caller's memory, and no part of the file.

  bool constant() const { return !data.empty(); }
  // Whether it is quantized, and its integers stand for themselves.
  bool HasUnitScale() const;
};

struct Node {
  std::string name;
  int type;
  std::string_view op;  // The name of `type`, such as "Conv2DFusion".
  FlatTable primitive, attributes;
  Ids inputs, outputs;
  int quantization;

  bool Is(std::initializer_list<std::string_view> ops) const;
  bool Broadcasts() const {
    return Is({"AddFusion", "SubFusion", "MulFusion", "DivFusion", "RealDiv", "Maximum", "Minimum", "SquaredDifference",
               "Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual"});
  }
  std::string Describe() const { return std::string(op) + " node '" + name + "'"; }
};

struct Graph {
  explicit Graph(Buffer file);

  // The nodes that `wanted` tensors depend on, in the order of `order`.
  Ids Ancestors(const Ids &wanted, const Ids &order) const;

  Buffer bytes;
  std::string version;
  std::vector<TensorSpec> tensors;
  std::vector<Node> nodes;
  Ids inputs, outputs;
  size_t subgraphs;
};

std::string_view OperatorName(int type);
bool Contains(const Ids &ids, uint32_t id);

}  // namespace bridge
