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
  using OwnedTensors = std::vector<std::unique_ptr<lite::Tensor>>;

  explicit Values(const Graph &graph);

  // A node's output takes no memory until `Create` is called for it. Until then it reads as an empty tensor.
  lite::Tensor &operator[](uint32_t id) const { return tensors_[id] ? *tensors_[id] : *placeholder_; }
  void Create(const Ids &ids);
  Tensors At(const Ids &ids) const;
  size_t size() const { return tensors_.size(); }

  // Does for a node's output what shape inference would.
  void SetFloatShape(uint32_t id, const Shape &shape);

  // Adds a temporary float32 tensor that is not in the file, for a tuned plan. Returns its id.
  uint32_t Add(const Shape &shape);
  // Drops the tensors from `Add`, and detaches the other temporary tensors from the arena.
  void Reset();
  // Does the same, but returns the tensors.
  OwnedTensors TakeAdded();
  // Puts back what `TakeAdded` has returned, under the same ids. No other tensor may have been added since.
  void RestoreAdded(OwnedTensors added);

  // Returns the shapes of the file's tensors in one list: for each its rank, and then its dimensions.
  std::vector<int> AllShapes() const;
  void RestoreShapes(const std::vector<int> &shapes);

  // Records the present shapes as the *full* ones, which the file was built for. Call it once, when all are inferred.
  void RecordFullShapes();
  // These two return the first dimension and the number of elements of a tensor's full shape.
  size_t FullLength(uint32_t id) const { return full_sizes_[id].length; }
  size_t FullSize(uint32_t id) const { return full_sizes_[id].elements; }
  // Gives an input or a constant the shape and the data of `source`, which must fit in its memory.
  void Resize(uint32_t id, const lite::Tensor &source);
  // Adds a constant to the digest if it differs from what it was before `Resize` first set it.
  void AddIfResized(uint32_t id, Digest &digest) const;
  // Returns a digest of all that `Resize` can change, apart from the inputs' data.
  Digest DigestOfSizes() const;

  // Gives the tensor a Buffer of its own, so that it can be read after a run. Its current value is preserved.
  void MakePersistent(uint32_t id);
  // Enlarges a persistent tensor's Buffer if its shape has outgrown it. The value is then lost.
  void GrowToFit(uint32_t id);
  void SetDynamic(uint32_t id) {
    temporary_[id] = false;
    dynamic_[id] = true;
  }
  bool IsDynamic(uint32_t id) const { return dynamic_[id]; }
  bool IsTemporary(uint32_t id) const { return temporary_[id]; }
  // Whether a training step changes this constant.
  bool IsWritten(uint32_t id) const { return written_[id]; }
  // Whether this is a constant that training does not change.
  bool IsFrozen(uint32_t id) const { return IsConstant((*this)[id]) && !written_[id]; }
  // Whether this constant's data is the caller's memory. No plan keeps a copy of such a constant.
  bool IsBorrowed(uint32_t id) const { return id < graph_.tensors.size() && graph_.tensors[id].borrowed; }

 private:
  struct FullSizes {
    uint32_t length, elements;
  };

  const Graph &graph_;
  std::map<uint32_t, Buffer> persistent_buffers_;
  OwnedTensors tensors_;
  const std::unique_ptr<lite::Tensor> placeholder_ = NewTensor(kFloat32, {0});
  std::vector<FullSizes> full_sizes_;            // For each tensor of the file. They are 0 for a dynamic one.
  std::map<uint32_t, Digest> original_digests_;  // For each constant that `Resize` has set.
  std::vector<bool> temporary_, written_, dynamic_;
};

}  // namespace bridge
