// Declares the exported C functions. Python's cffi binding reads the same headers, in mslite_train/capi/decl, so the
// compiler checks that the two agree.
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
