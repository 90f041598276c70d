// A 128-bit hash, by which the bridge recognises samples and constants that it has seen before.
#pragma once

#include "session/tensors.h"

namespace bridge {

// It folds bytes in by two independent multiply-and-fold chains. It resists chance, not an adversary.
class Digest {
 public:
  void AddBytes(const void *data, size_t size) {
    const char *bytes = static_cast<const char *>(data);
    uint64_t words[2];
    for (; size >= sizeof words; size -= sizeof words, bytes += sizeof words) {
      memcpy(words, bytes, sizeof words);
      Absorb(words[0], words[1]);
    }
    words[0] = words[1] = 0;
    if (size) memcpy(words, bytes, size);
    Absorb(words[0], words[1]);
  }
  void AddNumber(uint64_t number) { Absorb(number, 0); }
  void AddShape(const Shape &shape) {
    AddNumber(shape.size());
    for (int dim : shape) AddNumber(dim);
  }
  void AddTensor(const lite::Tensor &tensor) {
    AddShape(ShapeOf(tensor));
    AddBytes(tensor.data, tensor.Size());
  }

  bool operator==(const Digest &other) const { return state_ == other.state_; }
  bool operator!=(const Digest &other) const { return state_ != other.state_; }
  bool operator<(const Digest &other) const { return state_ < other.state_; }

 private:
  static uint64_t Mix(uint64_t a, uint64_t b) {
    const __uint128_t product = static_cast<__uint128_t>(a) * b;
    return static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64);
  }
  void Absorb(uint64_t a, uint64_t b) {
    state_ = {Mix(a ^ 0x9e3779b97f4a7c15, b ^ state_.first) + state_.first + 1,
              Mix(b ^ 0xc2b2ae3d27d4eb4f, a ^ state_.second) + state_.second + 1};
  }

  std::pair<uint64_t, uint64_t> state_ = {0x243f6a8885a308d3, 0x13198a2e03707344};
};

}  // namespace bridge
