// The exported functions. The binding reads the same declarations, so the compiler holds the two together.
#pragma once

#include <cstddef>
#include <cstdint>

#pragma GCC visibility push(default)
extern "C" {
// clang-format off
#include "decl/status.h"
#include "decl/types.h"
#include "decl/context.h"
#include "decl/tensor.h"
#include "decl/model.h"
#include "decl/bridge.h"
// clang-format on
}
#pragma GCC visibility pop
