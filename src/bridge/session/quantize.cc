// Quantizes an export's weights to int8: asymmetric, per tensor, from the minimum and maximum of its values.
#include "session/quantize.h"

#include <cmath>

namespace bridge {
namespace {

// The operators whose kernels take quantized weights. Element-wise ones refuse them.
constexpr std::string_view kDequantizingOperators[] = {"Conv2DFusion",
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

constexpr long kInt8Min = -128;
constexpr long kInt8Max = 127;
// Larger values, such as those of an attention mask, fit no useful scale.
constexpr float kMaxMagnitude = 1e9f;

// Converts a float32 constant to int8. It is left as it is if it has a huge value or a NaN.
void QuantizeTensor(schema::TensorT &tensor) {
  std::vector<float> values(tensor.data.size() / sizeof(float));
  memcpy(values.data(), tensor.data.data(), values.size() * sizeof(float));
  const auto is_in_range = [](float value) { return std::abs(value) < kMaxMagnitude; };
  if (!std::all_of(values.begin(), values.end(), is_in_range)) return;

  auto parameters = std::make_unique<schema::QuantParamT>();
  const auto [lowest, highest] = std::minmax_element(values.begin(), values.end());
  // The range includes zero, so that zero stays exact.
  parameters->min = std::min(*lowest, 0.f);
  parameters->max = std::max(*highest, 0.f);
  const double range = parameters->max - parameters->min;
  if (range > 0) parameters->scale = range / (kInt8Max - kInt8Min);
  parameters->zero_point = std::lround(kInt8Min - parameters->min / parameters->scale);
  parameters->narrow_range = false;
  parameters->initialized = true;

  tensor.data.resize(values.size());
  std::transform(values.begin(), values.end(), tensor.data.begin(), [&](float value) {
    const long quantized = std::lround(value / parameters->scale) + parameters->zero_point;
    return static_cast<uint8_t>(std::clamp(quantized, kInt8Min, kInt8Max));
  });
  tensor.data_type = kMSDataTypeNumberTypeInt8;
  tensor.quantization.clear();
  tensor.quantization.push_back(std::move(parameters));
}

}  // namespace

void QuantizeWeights(ModelFile &file, const Ids &candidates) {
  std::vector<bool> must_stay_float(file.tensors.size());
  for (const auto &node : file.nodes) {
    if (std::count(std::begin(kDequantizingOperators), std::end(kDequantizingOperators), OperatorOf(*node))) continue;
    for (uint32_t id : node->inputs) must_stay_float[id] = true;
  }
  std::vector<bool> quantized(file.tensors.size());
  for (uint32_t id : candidates) {
    schema::TensorT &tensor = *file.tensors[id];
    const bool is_float_weight = !tensor.data.empty() && tensor.data_type == kFloat32 && tensor.dims.size() >= 2;
    if (!is_float_weight || must_stay_float[id]) continue;
    QuantizeTensor(tensor);
    quantized[id] = tensor.data_type != kFloat32;
  }
  for (const auto &node : file.nodes) {
    if (std::any_of(node->inputs.begin(), node->inputs.end(), [&](uint32_t id) { return quantized[id]; }))
      node->quantization = kWeightQuantized;
  }
}

}  // namespace bridge
