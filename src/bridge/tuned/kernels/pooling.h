// Max pooling and its gradient. The library's pooling is scalar below 8 channels, and its gradient always is.
#pragma once

#include "tuned/kernels/window.h"
#include "tuned/threads/thread_pool.h"

namespace bridge {

void MaxPool(ThreadPool &pool, const Window &window, const float *x, float *y);
// Among equal maxima the first gets the gradient, as in the library and in PyTorch.
void MaxPoolGradient(ThreadPool &pool, const Window &window, const float *x, const float *dy, float *dx);

}  // namespace bridge
