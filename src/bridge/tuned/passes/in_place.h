// Lets a chain update a running value, such as the mean gradient of a virtual batch, where it is stored.
#pragma once

#include "tuned/step.h"

namespace bridge {

// Removes each Assign to an input of the graph whose new value a chain can write straight over the old one. That chain
// then lists the input among its outputs. Call it after FuseChains.
void AssignInPlace(const Graph &graph, const Values &values, Steps &steps);

}  // namespace bridge
