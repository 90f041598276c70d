// Work that need not be done for each product, or at each run.
#pragma once

#include "tuned/step.h"

namespace bridge {

// Has a step of its own pack a matrix that many products read, such as a recurrent layer's. With `constants`, also
// each layer's weights, where packing them is a fair share of its work.
void PackOnce(const Graph &graph, Values &values, bool constants, Steps &steps);

// Takes out the steps that read constants only.
Steps TakeConstantSteps(const Graph &graph, const Values &values, Steps &steps);

}  // namespace bridge
