// The C functions that concern training: train and eval mode, the learning rate, virtual batches (gradient
// accumulation), access to the weights, and exports. mslite_train/capi/decl/bridge.h documents those named MSBridge.
#include <sys/stat.h>

#include <cstdio>

#include "api/handles.h"
#include "session/export.h"

using namespace bridge;

namespace {

TrainSession &SessionToExport(MSModelHandle model, MSModelType type) {
  Require(type == kMSModelTypeMindIR, kMSStatusLiteParamInvalid, "the model type is invalid");
  return TrainSessionOf(model);
}

std::string CheckedPath(const char *path) {
  Require(path && *path, kMSStatusLiteParamInvalid, "the export's path is empty");
  return path;
}

// Replaces the file atomically, so that a failure leaves the old one.
void WriteFile(const std::string &path, const std::string &content) {
  static std::atomic<unsigned> serial;
  struct stat status;
  Require(stat(path.c_str(), &status) != 0 || S_ISREG(status.st_mode), kMSStatusLiteFileError,
          "the export's path is not a regular file");
  const std::string folder = path.substr(0, path.rfind('/') + 1);  // Empty if the path has no slash.
  const std::string temporary = folder + ".mslite-" + std::to_string(getpid()) + "-" + std::to_string(serial++);
  unlink(temporary.c_str());  // An earlier process with the same id may have left it.
  FILE *file = fopen(temporary.c_str(), "wxe");
  const bool is_written = file && fwrite(content.data(), 1, content.size(), file) == content.size() &&
                          fflush(file) == 0 && fsync(fileno(file)) == 0 && rename(temporary.c_str(), path.c_str()) == 0;
  const int error = errno;
  if (file) fclose(file);
  if (is_written) return;
  unlink(temporary.c_str());
  throw Failure(kMSStatusLiteFileError, path + ": " + strerror(error));
}

}  // namespace

bool MSModelGetTrainMode(MSModelHandle model) {
  return ValueOr(false, [&] { return TrainSessionOf(model).train_mode(); });
}

MSStatus MSModelSetTrainMode(MSModelHandle model, bool train) {
  return StatusOf([&] {
    // An inference model is in eval mode already.
    if (train || dynamic_cast<TrainSession *>(&SessionOf(model))) TrainSessionOf(model).SetTrainMode(train);
  });
}

float MSModelGetLearningRate(MSModelHandle model) {
  return ValueOr(0.f, [&] { return TrainSessionOf(model).LearningRate(); });
}

MSStatus MSModelSetLearningRate(MSModelHandle model, float learning_rate) {
  return StatusOf([&] { TrainSessionOf(model).SetLearningRate(learning_rate); });
}

// The last argument is a momentum, which has no effect upstream either.
MSStatus MSModelSetupVirtualBatch(MSModelHandle model, int multiplier, float learning_rate, float) {
  return StatusOf([&] { TrainSessionOf(model).SetupVirtualBatch(multiplier, learning_rate); });
}

// The caller frees the array and the handles. The tensors behind them stay the model's.
MSTensorHandleArray MSModelGetWeights(MSModelHandle model) {
  return ValueOr(kNoTensors, [&] {
    std::vector<MSTensorHandle> handles;
    for (lite::Tensor *weight : TrainSessionOf(model).FloatConstants()) handles.push_back(new TensorHandle{weight});
    return MSTensorHandleArray{handles.size(), MallocCopy(handles.data(), handles.size())};
  });
}

MSStatus MSModelUpdateWeights(MSModelHandle model, MSTensorHandleArray weights) {
  return StatusOf([&] { TrainSessionOf(model).UpdateConstants(TensorsOf(weights)); });
}

MSStatus MSExportModel(MSModelHandle model, MSModelType type, const char *path, MSQuantizationType quantization,
                       bool inference, char **outputs, size_t count) {
  return StatusOf([&] {
    std::string name = CheckedPath(path);
    // Upstream too appends the suffix if it is missing.
    if (name.substr(name.rfind('.') + 1) != "ms") name += ".ms";
    WriteFile(name, Export(SessionToExport(model, type), quantization, inference, StringsOf(outputs, count)));
  });
}

MSStatus MSExportModelBuffer(MSModelHandle model, MSModelType type, char **data, size_t *size,
                             MSQuantizationType quantization, bool inference, char **outputs, size_t count) {
  return StatusOf([&] {
    Deref<char *>(data) = nullptr;
    Deref<size_t>(size) = 0;
    const std::string bytes = Export(SessionToExport(model, type), quantization, inference, StringsOf(outputs, count));
    *data = MallocCopy(bytes.data(), bytes.size());
    *size = bytes.size();
  });
}

// Writes the weights alone, for code that MindSpore Lite Micro has generated for a microcontroller.
MSStatus MSExportWeightsCollaborateWithMicro(MSModelHandle model, MSModelType type, const char *path, bool inference,
                                             bool float16, char **changeable, size_t count) {
  return StatusOf([&] {
    Require(inference, kMSStatusLiteNotSupport, "Micro takes the weights of an inference model only");
    WriteFile(CheckedPath(path),
              ExportMicroWeights(SessionToExport(model, type), float16, StringsOf(changeable, count)));
  });
}

MSStatus MSBridgeResizeTraining(MSModelHandle model, MSTensorHandleArray tensors) {
  return StatusOf([&] { TrainSessionOf(model).SetShapes(TensorsOf(tensors)); });
}

MSStatus MSBridgePlanMemory(MSModelHandle model, size_t budget, bool with_callbacks, MSBridgeMemory *memory) {
  return StatusOf([&] { Deref<MSBridgeMemory>(memory) = TrainSessionOf(model).PlanWithin(budget, with_callbacks); });
}

MSStatus MSBridgeReleaseMemory(MSModelHandle model) {
  return StatusOf([&] { TrainSessionOf(model).ReleaseMemory(); });
}

bool MSBridgeStepWasPartial(MSModelHandle model) {
  return ValueOr(false, [&] { return TrainSessionOf(model).step_was_partial(); });
}

MSStatus MSBridgeKeepPredictions(MSModelHandle model, bool keep) {
  return StatusOf([&] { TrainSessionOf(model).KeepPredictions(keep); });
}

MSStatus MSBridgeSetFeatureCache(MSModelHandle model, size_t bytes) {
  return StatusOf([&] { TrainSessionOf(model).feature_cache().Reset(bytes); });
}

MSStatus MSBridgeSeedDropout(MSModelHandle model, uint64_t seed, uint64_t steps) {
  return StatusOf([&] { TrainSessionOf(model).SeedDropout(seed, steps); });
}

MSStatus MSBridgeSetProfiling(MSModelHandle model, bool enable) {
  return StatusOf([&] { TrainSessionOf(model).profile().enabled = enable; });
}

const char *MSBridgeGetProfile(MSModelHandle model) {
  return ValueOr<const char *>("", [&] { return TrainSessionOf(model).profile().text.c_str(); });
}
