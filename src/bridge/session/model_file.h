// An editable copy of a .ms file, from which exports are made. The library's own code unpacks and serializes it.
#pragma once

#include "session/tensors.h"

namespace bridge {

namespace schema = mindspore::schema;

class ModelFile : public schema::MetaGraphFields {
 public:
  explicit ModelFile(const Graph &graph);

  // Makes tensor `id` a constant with the value that `source` has now.
  void StoreConstant(uint32_t id, const lite::Tensor &source);
  // Drops all other nodes, and the tensors that only those use. The remaining tensors are renumbered in the order of
  // their first use, so all earlier ids become invalid.
  void KeepOnly(const Ids &kept_nodes);

  // Returns the bytes of the .ms file.
  std::string Pack() const;
};

std::string_view OperatorOf(const schema::CNodeT &node);

}  // namespace bridge
