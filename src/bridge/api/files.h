#pragma once

#include <string>
#include <string_view>

#include "session/buffer.h"

namespace bridge {

Buffer ReadModelFile(const char *path);
Buffer CopyModelBytes(const void *data, size_t size);

// Replaces the file in one step.
void WriteFile(const std::string &path, std::string_view content);

}  // namespace bridge
