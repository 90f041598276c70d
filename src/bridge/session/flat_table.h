// A minimal reader of FlatBuffers tables, the records that a .ms file is made of. A field is addressed by its position
// in the schema. Nothing here checks bounds, so the file must have been verified first.
#pragma once

#include <cstdint>
#include <cstring>
#include <string_view>
#include <vector>

namespace bridge {

// These describe a field. The generated attributes.h has one for each attribute of an operator, so that
// `node.attributes[attr::Conv2DFusion::group]` reads that attribute.
template <class T>
struct ScalarField {
  int position;
  T fallback;  // The schema's default, for a table that leaves the field out.
};
struct ListField {
  int position;
};

// A view of one table. A missing table, string or vector reads as an empty one.
class FlatTable {
 public:
  FlatTable() = default;
  static FlatTable Root(const char *file) { return FlatTable(FollowOffset(file)); }

  const void *address() const { return table_; }

  template <class T>
  T Scalar(int field, T fallback = {}) const {
    const char *pointer = FieldAddress(field);
    return pointer ? Load<T>(pointer) : fallback;
  }

  template <class T>
  T operator[](ScalarField<T> field) const {
    return Scalar(field.position, field.fallback);
  }
  std::vector<int> operator[](ListField field) const { return Numbers<int64_t, int>(field.position); }

  // Returns a string or a vector of bytes. For any other vector, the view's size is the number of items.
  std::string_view Bytes(int field) const {
    const char *vector = TargetAddress(field);
    return vector ? std::string_view(vector + sizeof(uint32_t), Load<uint32_t>(vector)) : std::string_view();
  }

  // Returns a vector of `Stored` numbers, each converted to `Wanted`.
  template <class Stored, class Wanted = Stored>
  std::vector<Wanted> Numbers(int field) const {
    const std::string_view items = Bytes(field);
    std::vector<Wanted> numbers(items.size());
    for (size_t i = 0; i < numbers.size(); ++i)
      numbers[i] = static_cast<Wanted>(Load<Stored>(items.data() + i * sizeof(Stored)));
    return numbers;
  }

  FlatTable Table(int field) const { return FlatTable(TargetAddress(field)); }

  std::vector<FlatTable> Tables(int field) const {
    const std::string_view items = Bytes(field);
    std::vector<FlatTable> tables(items.size());
    for (size_t i = 0; i < tables.size(); ++i) tables[i] = FlatTable(FollowOffset(items.data() + i * sizeof(uint32_t)));
    return tables;
  }

 private:
  explicit FlatTable(const char *pointer) : table_(pointer) {}

  template <class T>
  static T Load(const char *pointer) {
    T value;
    memcpy(&value, pointer, sizeof value);
    return value;
  }
  // Returns the address that the relative offset stored in `pointer` points to.
  static const char *FollowOffset(const char *pointer) { return pointer + Load<uint32_t>(pointer); }

  // Returns the address of the field's value, or null if the table leaves the field out. A table starts with the
  // distance back to its vtable. That is an array of uint16_t: its own size, the table's size, and each field's offset.
  const char *FieldAddress(int field) const {
    if (!table_) return nullptr;
    const char *vtable = table_ - Load<int32_t>(table_);
    constexpr int kHeaderEntries = 2;
    const uint16_t vtable_size = Load<uint16_t>(vtable);
    const size_t entry = (kHeaderEntries + field) * sizeof(uint16_t);
    if (entry >= vtable_size) return nullptr;
    const uint16_t offset = Load<uint16_t>(vtable + entry);
    return offset ? table_ + offset : nullptr;
  }
  // Returns the address of the table, string or vector that the field refers to, or null.
  const char *TargetAddress(int field) const {
    const char *pointer = FieldAddress(field);
    return pointer ? FollowOffset(pointer) : nullptr;
  }

  const char *table_ = nullptr;
};

}  // namespace bridge
