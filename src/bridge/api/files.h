// File input and output for the C API: getting a model's bytes into a Buffer, and writing an export.
#pragma once

#include <string>
#include <string_view>

#include "session/buffer.h"

namespace bridge {

Buffer ReadModelFile(const char *path);
Buffer CopyModelBytes(const void *data, size_t size);

// Replaces the file atomically, so that a failure leaves the old one.
void WriteFile(const std::string &path, std::string_view content);

}  // namespace bridge
