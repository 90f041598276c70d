// Exports a train session's current weights, which the wheel has no code for. Each function returns the bytes of a
// file, and none affects further training.
#pragma once

#include "session/train_session.h"

namespace bridge {

using Names = std::vector<std::string>;

// Exports the whole training graph with its optimizer state. With `inference`, it exports only the forward pass that
// computes the tensors named in `outputs`, or eval mode's outputs if there are no names.
std::string Export(TrainSession &session, MSQuantizationType quantization, bool inference, const Names &outputs);
// Exports the constants of the inference export back to back, for MindSpore Lite Micro. Each one that is named in
// `changeable` is preceded by its dimensions.
std::string ExportMicroWeights(TrainSession &session, bool float16, const Names &changeable);

}  // namespace bridge
