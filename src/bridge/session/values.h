// The tensors of a train session, and where their data lives.
#pragma once

#include <map>

#include "session/tensors.h"

namespace bridge {

class Values {
 public:
  explicit Values(const Graph &graph);

  lite::Tensor &operator[](uint32_t id) const { return *tensors_[id]; }
  Tensors At(const Ids &ids) const;
  size_t size() const { return tensors_.size(); }

  // A new temporary float32 tensor.
  uint32_t Add(const Shape &shape);
  // Drops what was added, and takes the temporary tensors' memory away.
  void Reset();
  // Gives the tensor a Buffer of its own, so that it can be read after a run. A value that it has stays.
  void Keep(uint32_t id);
  // Call when its shape may have grown.
  void Refit(uint32_t id);
  // The tensor's shape depends on data, so its kernel allocates it at each run.
  void SetDynamic(uint32_t id) {
    temporary_[id] = false;
    dynamic_[id] = true;
  }
  bool IsDynamic(uint32_t id) const { return dynamic_[id]; }
  // Whether a plan has to find room for it.
  bool IsTemporary(uint32_t id) const { return temporary_[id]; }
  // Whether a training step changes this constant.
  bool IsWritten(uint32_t id) const { return written_[id]; }
  bool IsFrozen(uint32_t id) const { return tensors_[id]->category <= lite::kConstScalar && !written_[id]; }
  // No plan keeps a copy of such a constant.
  bool IsBorrowed(uint32_t id) const { return id < graph_.tensors.size() && graph_.tensors[id].borrowed; }

 private:
  const Graph &graph_;
  std::map<uint32_t, Buffer> kept_;
  std::vector<std::unique_ptr<lite::Tensor>> tensors_;
  std::vector<bool> temporary_, written_, dynamic_;
};

}  // namespace bridge
