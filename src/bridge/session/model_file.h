// A .ms file in editable form, unpacked and packed by the library's own code.
#pragma once

#include "session/tensors.h"

namespace bridge {

namespace schema = mindspore::schema;

class ModelFile : public schema::MetaGraphFields {
 public:
  explicit ModelFile(const Graph &graph);

  // Makes the tensor a constant with the value that `source` has now.
  void Store(uint32_t id, const lite::Tensor &source);
  // Keeps these nodes, and the tensors that they use in the order of first use.
  void Keep(const Ids &kept_nodes);

  std::string Pack() const;
};

std::string_view OperatorOf(const schema::CNodeT &node);

}  // namespace bridge
