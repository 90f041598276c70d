// The run-time tensors of a train session, indexed like Graph::tensors, and where each one's data lives:
// - A constant points into the model file's bytes, or into memory that is borrowed from the caller.
// - A temporary tensor gets a place in the shared arena (see layout.h), and is valid only during a run.
// - A persistent tensor, such as an input or an output of the model, has a Buffer of its own.
// - A dynamic tensor has a shape that depends on data, so its kernel allocates it at each run.
#pragma once

#include <map>

#include "session/digest.h"

namespace bridge {

class Values {
 public:
  // What a session sets aside with the plans for one choice of sizes.
  struct Saved {
    std::vector<int> shapes;  // For each tensor of the file, its rank and then its dimensions.
    std::vector<std::unique_ptr<lite::Tensor>> added;
  };

  explicit Values(const Graph &graph);

  // A node's output takes no memory until `Create` is called for it. Until then it reads as an empty tensor.
  lite::Tensor &operator[](uint32_t id) const { return slots_[id].tensor ? *slots_[id].tensor : *placeholder_; }
  void Create(const Ids &ids);
  Tensors At(const Ids &ids) const;
  size_t size() const { return slots_.size(); }

  // Adds a temporary float32 tensor that is not in the file, for a tuned plan. Returns its id.
  uint32_t Add(const Shape &shape);
  // Drops the tensors from `Add`, and detaches the other temporary tensors from the arena.
  void Reset();
  // Does the same, but returns those tensors and the present shapes.
  Saved Save();
  // Puts them back, under the same ids. No other tensor may have been added since.
  void Restore(Saved saved);

  // Records the present shapes as the *full* ones, which the file was built for. Call it once, when all are inferred.
  void RecordFullShapes();
  // These two return the first dimension and the number of elements of a tensor's full shape.
  size_t FullLength(uint32_t id) const { return slots_[id].full_length; }
  size_t FullSize(uint32_t id) const { return slots_[id].full_size; }

  // Gives the tensor a Buffer of its own, so that it can be read after a run. Its current value is preserved.
  void MakePersistent(uint32_t id);
  // Enlarges a persistent tensor's Buffer if its shape has outgrown it. The value is then lost.
  void GrowToFit(uint32_t id);
  void SetDynamic(uint32_t id) { slots_[id].storage = kDynamic; }
  bool IsDynamic(uint32_t id) const { return slots_[id].storage == kDynamic; }
  bool IsTemporary(uint32_t id) const { return slots_[id].storage == kTemporary; }
  // Whether a training step changes this constant.
  bool IsWritten(uint32_t id) const { return slots_[id].is_written; }
  // Whether this is a constant that training does not change.
  bool IsFrozen(uint32_t id) const { return IsConstant((*this)[id]) && !IsWritten(id); }
  // Whether this constant's data is the caller's memory. No plan keeps a copy of such a constant.
  bool IsBorrowed(uint32_t id) const { return id < graph_.tensors.size() && graph_.tensors[id].borrowed; }

 private:
  enum Storage : uint8_t { kTemporary, kLasting, kDynamic };  // Constants and persistent tensors are lasting.
  struct Slot {
    std::unique_ptr<lite::Tensor> tensor;
    uint32_t full_length = 0, full_size = 0;  // They are 0 for a dynamic tensor.
    Storage storage = kTemporary;
    bool is_written = false;
  };

  const Graph &graph_;
  std::map<uint32_t, Buffer> persistent_buffers_;
  std::vector<Slot> slots_;
  const std::unique_ptr<lite::Tensor> placeholder_ = NewTensor(kFloat32, {0});
};

}  // namespace bridge
