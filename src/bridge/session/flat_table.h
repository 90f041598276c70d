// Reads the fields of a FlatBuffers table that has been verified. Fields go by their position in the schema.
#pragma once

#include <cstdint>
#include <cstring>
#include <string_view>
#include <vector>

namespace bridge {

// The generated attributes.h has one of these for each attribute, such as attr::Conv2DFusion::group.
template <class T>
struct ScalarField {
  int position;
  T fallback;
};
struct ListField {
  int position;
};

class FlatTable {
 public:
  FlatTable() = default;
  static FlatTable Root(const char *file) { return FlatTable(Follow(file)); }

  const void *address() const { return at_; }

  template <class T>
  T Scalar(int field, T fallback = {}) const {
    const char *at = Field(field);
    return at ? Load<T>(at) : fallback;
  }

  template <class T>
  T operator[](ScalarField<T> field) const {
    return Scalar(field.position, field.fallback);
  }
  std::vector<int> operator[](ListField field) const { return Numbers<int64_t, int>(field.position); }

  // A string, or a vector of bytes.
  std::string_view Bytes(int field) const {
    const char *vector = Target(field);
    return vector ? std::string_view(vector + 4, Load<uint32_t>(vector)) : std::string_view();
  }

  template <class Stored, class Wanted = Stored>
  std::vector<Wanted> Numbers(int field) const {
    const std::string_view items = Bytes(field);
    std::vector<Wanted> numbers(items.size());
    for (size_t i = 0; i < numbers.size(); ++i)
      numbers[i] = static_cast<Wanted>(Load<Stored>(items.data() + i * sizeof(Stored)));
    return numbers;
  }

  FlatTable Table(int field) const { return FlatTable(Target(field)); }

  std::vector<FlatTable> Tables(int field) const {
    const std::string_view items = Bytes(field);
    std::vector<FlatTable> tables(items.size());
    for (size_t i = 0; i < tables.size(); ++i) tables[i] = FlatTable(Follow(items.data() + 4 * i));
    return tables;
  }

 private:
  explicit FlatTable(const char *at) : at_(at) {}

  template <class T>
  static T Load(const char *at) {
    T value;
    memcpy(&value, at, sizeof value);
    return value;
  }
  static const char *Follow(const char *at) { return at + Load<uint32_t>(at); }

  const char *Field(int field) const {
    if (!at_) return nullptr;
    const char *vtable = at_ - Load<int32_t>(at_);
    const int slot = 4 + 2 * field;
    const uint16_t offset = slot < Load<uint16_t>(vtable) ? Load<uint16_t>(vtable + slot) : 0;
    return offset ? at_ + offset : nullptr;
  }
  const char *Target(int field) const {
    const char *at = Field(field);
    return at ? Follow(at) : nullptr;
  }

  const char *at_ = nullptr;
};

}  // namespace bridge
