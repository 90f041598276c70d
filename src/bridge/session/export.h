// The exporter that the wheel lacks. No export changes the session's training.
#pragma once

#include "session/train_session.h"

namespace bridge {

using Names = std::vector<std::string>;

std::string ExportTraining(const TrainSession &session, bool quantize);
// With no `outputs`, those of eval mode.
std::string ExportInference(TrainSession &session, bool quantize, const Names &outputs);
// The constants of the inference export, back to back. Each `changeable` one is preceded by its dims.
std::string ExportMicroWeights(TrainSession &session, bool float16, const Names &changeable);

}  // namespace bridge
