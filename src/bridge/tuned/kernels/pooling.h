// Max pooling and its gradient. The library's are scalar, the first for fewer than 8 channels and the second always.
#pragma once

#include "tuned/kernels/window.h"
#include "tuned/threads/thread_pool.h"

namespace bridge {

void MaxPool(ThreadPool &pool, const Window &window, const float *x, float *y);
// Of equal inputs the first gets the gradient, as in the library and in PyTorch.
void MaxPoolGradient(ThreadPool &pool, const Window &window, const float *x, const float *dy, float *dx);

}  // namespace bridge
