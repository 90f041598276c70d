// Passes for the small composites: a tanh or a max pool with its workaround, and a cross-entropy with its gradient.
// Int8 weights have a pass of their own, and `Lower` makes the steps of recurrent layers.
#pragma once

#include "tuned/step.h"

namespace bridge {

// Replaces the step that computes a composite's result by one that computes it from the operands, if their types and
// shapes allow that. The steps in between are left for DropUnused.
void UseComposites(const std::vector<Composite> &composites, const Values &values, Steps &steps);

// Lets the gradient of a large vocabulary's logits overwrite them, if no other step reads them.
void OverwriteLogits(const Values &values, Steps &steps);

}  // namespace bridge
