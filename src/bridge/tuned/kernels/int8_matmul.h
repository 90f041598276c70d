// Products with a matrix of int8 codes.
#pragma once

#include "tuned/kernels/matmul.h"

namespace bridge {

// `b` stands for the product's own, and is stored transposed if it is `turned`.
void MultiplyCodes(ThreadPool &pool, const Product &product, const Codes &b, bool turned);

}  // namespace bridge
