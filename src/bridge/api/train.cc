// The C functions of upstream's model_c.h that concern training: the train config, train and eval mode, the learning
// rate, virtual batches (gradient accumulation), access to the weights, and exports.
#include "api/files.h"
#include "api/handles.h"
#include "session/export.h"

using namespace bridge;

namespace {

TrainSession &TrainSessionOf(MSModelHandle model) { return Deref<ModelHandle>(model).training(); }

TrainSession &SessionToExport(MSModelHandle model, MSModelType type) {
  Require(type == kMSModelTypeMindIR, kMSStatusLiteParamInvalid, "the model type is invalid");
  return TrainSessionOf(model);
}

std::string CheckedPath(const char *path) {
  Require(path && *path, kMSStatusLiteParamInvalid, "the export's path is empty");
  return path;
}

// Returns the bytes of the exported .ms file. For the two requests that are refused here, upstream reports success and
// writes something other than what was asked for.
std::string Export(TrainSession &session, MSQuantizationType quantization, bool inference, const Names &outputs) {
  Require(quantization == kMSNO_QUANT || quantization == kMSWEIGHT_QUANT, kMSStatusLiteNotSupport,
          "an export can quantize weights only");
  Require(inference || outputs.empty(), kMSStatusLiteNotSupport, "only an inference export can choose its outputs");
  const bool quantize = quantization == kMSWEIGHT_QUANT;
  return inference ? ExportInference(session, quantize, outputs) : ExportTraining(session, quantize);
}

}  // namespace

MSTrainCfgHandle MSTrainCfgCreate() {
  return ValueOr<MSTrainCfgHandle>(nullptr, [] { return new TrainConfig; });
}

void MSTrainCfgDestroy(MSTrainCfgHandle *config) { Destroy<TrainConfig>(config); }

char **MSTrainCfgGetLossName(MSTrainCfgHandle config, size_t *count) {
  return ValueOr<char **>(nullptr, [&] {
    const Names &names = Deref<TrainConfig>(config).loss_names;
    Deref<size_t>(count) = names.size();
    std::vector<char *> copies;
    for (const std::string &name : names) copies.push_back(MallocString(name));
    return MallocCopy(copies.data(), copies.size());
  });
}

void MSTrainCfgSetLossName(MSTrainCfgHandle config, const char **names, size_t count) {
  if (names) StatusOf([&] { Deref<TrainConfig>(config).loss_names = StringsOf(names, count); });
}

MSOptimizationLevel MSTrainCfgGetOptimizationLevel(MSTrainCfgHandle config) {
  return ValueOr(kMSKO0, [&] { return Deref<TrainConfig>(config).level; });
}

void MSTrainCfgSetOptimizationLevel(MSTrainCfgHandle config, MSOptimizationLevel level) {
  StatusOf([&] { Deref<TrainConfig>(config).level = level; });
}

bool MSModelGetTrainMode(MSModelHandle model) {
  return ValueOr(false, [&] { return TrainSessionOf(model).train_mode(); });
}

MSStatus MSModelSetTrainMode(MSModelHandle model, bool train) {
  return StatusOf([&] {
    const bool is_train_session = dynamic_cast<TrainSession *>(&Deref<ModelHandle>(model).session()) != nullptr;
    if (!is_train_session && !train) return;  // An inference model is in eval mode already.
    TrainSessionOf(model).SetTrainMode(train);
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
    for (lite::Tensor *weight : TrainSessionOf(model).FloatConstants()) handles.push_back(new TensorHandle(weight));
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
