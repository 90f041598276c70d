#include "session/quantize.h"

#include <cmath>

namespace bridge {
namespace {

// The operators whose kernels take quantized weights. Element-wise ones refuse them.
constexpr std::string_view kDecoders[] = {"Conv2DFusion",
                                          "Conv2dTransposeFusion",
                                          "Conv2DBackpropInputFusion",
                                          "MatMulFusion",
                                          "FullConnection",
                                          "Gather",
                                          "LSTM",
                                          "GRU",
                                          "Transpose",
                                          "SGD",
                                          "ApplyMomentum",
                                          "Adam"};

void Quantize(schema::TensorT &tensor) {
  std::vector<float> values(tensor.data.size() / sizeof(float));
  memcpy(values.data(), tensor.data.data(), values.size() * sizeof(float));
  // Such as an attention mask: no scale can hold it.
  if (!std::all_of(values.begin(), values.end(), [](float value) { return std::abs(value) < 1e9f; })) return;

  auto parameters = std::make_unique<schema::QuantParamT>();
  const auto [lowest, highest] = std::minmax_element(values.begin(), values.end());
  // The range includes zero, so that zero stays exact.
  parameters->min = std::min(*lowest, 0.f);
  parameters->max = std::max(*highest, 0.f);
  if (parameters->max > parameters->min) parameters->scale = (parameters->max - parameters->min) / 255;
  parameters->zero_point = std::lround(-128 - parameters->min / parameters->scale);
  parameters->narrow_range = false;
  parameters->initialized = true;

  tensor.data.resize(values.size());
  std::transform(values.begin(), values.end(), tensor.data.begin(), [&](float value) {
    return static_cast<uint8_t>(
        std::clamp(std::lround(value / parameters->scale) + parameters->zero_point, -128L, 127L));
  });
  tensor.data_type = kMSDataTypeNumberTypeInt8;
  tensor.quantization.clear();
  tensor.quantization.push_back(std::move(parameters));
}

}  // namespace

void QuantizeWeights(ModelFile &file, const Ids &candidates) {
  std::vector<bool> quantized(file.tensors.size()), must_stay(file.tensors.size());
  for (const auto &node : file.nodes) {
    if (std::count(std::begin(kDecoders), std::end(kDecoders), OperatorOf(*node))) continue;
    for (uint32_t id : node->inputs) must_stay[id] = true;
  }
  for (uint32_t id : candidates) {
    schema::TensorT &tensor = *file.tensors[id];
    if (must_stay[id] || tensor.data.empty() || tensor.data_type != kFloat32 || tensor.dims.size() < 2) continue;
    Quantize(tensor);
    quantized[id] = tensor.data_type != kFloat32;
  }
  for (const auto &node : file.nodes) {
    if (std::any_of(node->inputs.begin(), node->inputs.end(), [&](uint32_t id) { return quantized[id]; }))
      node->quantization = kWeightQuantized;
  }
}

}  // namespace bridge
