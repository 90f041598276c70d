// Max pooling and its gradient. The library's are scalar, the first for fewer than 8 channels and the second always.
#pragma once

#include "tuned/pool.h"
#include "tuned/window.h"

namespace bridge {

void MaxPool(Pool &pool, const Window &window, const float *x, float *y);
// Of equal inputs the first gets the gradient, as in the library and in PyTorch.
void MaxPoolGradient(Pool &pool, const Window &window, const float *x, const float *dy, float *dx);

}  // namespace bridge
