// model_c.h: the train config, and steering and exporting a train session.
#include "api/files.h"
#include "api/handles.h"
#include "session/export.h"

using namespace bridge;

namespace {

TrainSession &Training(MSModelHandle model) { return Deref<ModelHandle>(model).training(); }

TrainSession &ForExport(MSModelHandle model, MSModelType type) {
  Require(type == kMSModelTypeMindIR, kMSStatusLiteParamInvalid, "the model type is invalid");
  return Training(model);
}

std::string CheckedPath(const char *path) {
  Require(path && *path, kMSStatusLiteParamInvalid, "the export's path is empty");
  return path;
}

// Upstream reports success for the two requests refused here, and writes something else than was asked for.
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
    for (const std::string &name : names) copies.push_back(MallocCopy(name.c_str(), name.size() + 1));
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
  return ValueOr(false, [&] { return Training(model).train_mode(); });
}

MSStatus MSModelSetTrainMode(MSModelHandle model, bool train) {
  return StatusOf([&] {
    // An inference model is in eval mode already.
    if (train || dynamic_cast<TrainSession *>(&Deref<ModelHandle>(model).session()))
      Training(model).SetTrainMode(train);
  });
}

float MSModelGetLearningRate(MSModelHandle model) {
  return ValueOr(0.f, [&] { return Training(model).LearningRate(); });
}

MSStatus MSModelSetLearningRate(MSModelHandle model, float rate) {
  return StatusOf([&] { Training(model).SetLearningRate(rate); });
}

// The momentum has no effect upstream either.
MSStatus MSModelSetupVirtualBatch(MSModelHandle model, int multiplier, float rate, float) {
  return StatusOf([&] { Training(model).SetupVirtualBatch(multiplier, rate); });
}

MSTensorHandleArray MSModelGetWeights(MSModelHandle model) {
  return ValueOr(MSTensorHandleArray{0, nullptr}, [&] {
    std::vector<MSTensorHandle> handles;
    for (lite::Tensor *weight : Training(model).FloatConstants()) handles.push_back(new TensorHandle(weight));
    return MSTensorHandleArray{handles.size(), MallocCopy(handles.data(), handles.size())};
  });
}

MSStatus MSModelUpdateWeights(MSModelHandle model, MSTensorHandleArray weights) {
  return StatusOf([&] { Training(model).UpdateConstants(TensorsOf(weights)); });
}

MSStatus MSExportModel(MSModelHandle model, MSModelType type, const char *path, MSQuantizationType quantization,
                       bool inference, char **outputs, size_t count) {
  return StatusOf([&] {
    std::string name = CheckedPath(path);
    // As upstream does.
    if (name.substr(name.rfind('.') + 1) != "ms") name += ".ms";
    WriteFile(name, Export(ForExport(model, type), quantization, inference, StringsOf(outputs, count)));
  });
}

MSStatus MSExportModelBuffer(MSModelHandle model, MSModelType type, char **data, size_t *size,
                             MSQuantizationType quantization, bool inference, char **outputs, size_t count) {
  return StatusOf([&] {
    Deref<char *>(data) = nullptr;
    Deref<size_t>(size) = 0;
    const std::string bytes = Export(ForExport(model, type), quantization, inference, StringsOf(outputs, count));
    *data = MallocCopy(bytes.data(), bytes.size());
    *size = bytes.size();
  });
}

MSStatus MSExportWeightsCollaborateWithMicro(MSModelHandle model, MSModelType type, const char *path, bool inference,
                                             bool float16, char **changeable, size_t count) {
  return StatusOf([&] {
    Require(inference, kMSStatusLiteNotSupport, "Micro takes the weights of an inference model only");
    WriteFile(CheckedPath(path), ExportMicroWeights(ForExport(model, type), float16, StringsOf(changeable, count)));
  });
}
