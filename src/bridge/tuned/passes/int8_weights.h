// The pass for frozen weights that a file stores as int8. It keeps them from ever being dequantized all at once.
#pragma once

#include "tuned/step.h"

namespace bridge {

// Makes matmuls and embedding look-ups read the int8 values directly. A convolution gets a step just before it that
// dequantizes its filters, so the floats live only for that layer.
void UseInt8Weights(const Graph &graph, const std::vector<Composite> &composites, Values &values, Steps &steps);

}  // namespace bridge
