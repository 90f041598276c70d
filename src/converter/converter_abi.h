// The converter of the pinned wheel, which exports it but ships no header for it.
// `nm -DC libmindspore_converter.so | grep mindspore::Converter::` lists the members.
#pragma once

#include <memory>
#include <vector>

#include "include/api/format.h"
#include "include/api/status.h"
#include "include/api/types.h"

namespace mindspore {
namespace converter {
enum FmkType : int { kMindIr = 3 };
}

struct Converter {
  Converter();
  void SetInputFormat(Format);
  void SetSaveType(ModelType);
  // Appends ".ms" to `output`.
  Status Convert(converter::FmkType, const std::vector<char> &source, const std::vector<char> &output,
                 const std::vector<char> &caffe_weights);

  std::shared_ptr<void> options;  // Its only data member.
};
}  // namespace mindspore
