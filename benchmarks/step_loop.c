// The C side of step_overhead.py: a training loop through the C API.
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

// clang-format off
#include "decl/status.h"
#include "decl/types.h"
#include "decl/context.h"
#include "decl/tensor.h"
#include "decl/model.h"
// clang-format on

// Trains `steps` times on `batch`, which has the data of each input. Returns the last loss, or -1 after a failure.
float step_loop(MSModelHandle model, const void *const *batch, int steps) {
  const MSTensorHandleArray inputs = MSModelGetInputs(model);
  const MSTensorHandleArray outputs = MSModelGetOutputs(model);
  float loss = 0;
  for (int step = 0; step < steps; ++step) {
    for (size_t i = 0; i < inputs.handle_num; ++i) {
      memcpy(MSTensorGetMutableData(inputs.handle_list[i]), batch[i], MSTensorGetDataSize(inputs.handle_list[i]));
    }
    if (MSRunStep(model, NULL, NULL) != kMSStatusSuccess) return -1;
    loss = *(const float *)MSTensorGetData(outputs.handle_list[0]);
  }
  return loss;
}
