#include "tuned/tasks.h"

#include <cmath>

#include "tuned/kernels/chain.h"
#include "tuned/kernels/channels.h"
#include "tuned/kernels/convolution.h"
#include "tuned/kernels/copying.h"
#include "tuned/kernels/depthwise.h"
#include "tuned/kernels/int8_matmul.h"
#include "tuned/kernels/masked_loss.h"
#include "tuned/kernels/matmul.h"
#include "tuned/kernels/pooling.h"
#include "tuned/kernels/winograd.h"
#include "tuned/passes/int8_weights.h"
#include "tuned/passes/lower.h"

namespace bridge {
namespace {

// A step with its tensors.
struct Operands {
  float *In(size_t position) const { return Floats(*inputs[position]); }
  float *Out(size_t position = 0) const { return Floats(*outputs[position]); }
  size_t Size() const { return outputs[0]->ElementsNum(); }
  Columns ColumnsOf(size_t position) const {
    const lite::Tensor &tensor = *inputs[position];
    const size_t channels = tensor.dims[tensor.rank - 1];
    return {tensor.ElementsNum() / channels, channels};
  }

  Step step;
  const Node &node;
  Tensors inputs, outputs;
  ThreadPool &pool;
};

// The layer's bias with a folded batch norm applied. The kernels read whole vectors of it.
const float *EffectiveBias(const Operands &with, size_t channels, std::vector<float> &bias) {
  const Step &step = with.step;
  if (!step.has_norm) return step.has_bias ? with.In(2) : nullptr;
  bias.assign(channels + 16, 0.f);
  if (step.has_bias) std::copy_n(with.In(2), channels, bias.begin());
  const float *norm = Floats(*with.inputs.back());
  for (size_t channel = 0; channel < channels; ++channel)
    bias[channel] = bias[channel] * norm[channel] + norm[channels + channel];
  return bias.data();
}

// Calls use(layer) with the way to compute a convolution or its input's gradient.
template <class Use>
auto WithLayer(const Step &step, const Values &values, Use use) {
  const bool forward = step.kind != Kind::kInputGradient;
  if (step.window.depthwise()) return use(Depthwise(step.window, forward));
  // Filters that train keep the smaller rounding error, which batch norms in training mode amplify.
  if (const auto layer = forward && HasFrozenFilters(step, values) ? Winograd::For(step.window) : std::nullopt)
    return use(*layer);
  return use(Convolution(step.window, forward ? Convolution::kForward : Convolution::kBackward));
}

template <class Layer>
Task ConvolutionTask(const Operands &with, Layer layer, TaskContext &context) {
  const auto pack = [with, layer](size_t position, float *packed) {
    layer.Pack(with.pool, with.In(position), with.step.has_norm ? Floats(*with.inputs.back()) : nullptr, packed);
  };
  if (with.step.kind == Kind::kPack) return [with, pack] { pack(0, with.Out()); };
  Buffer *kept = HasFrozenFilters(with.step, context.values) ? &context.frozen_filters[with.step.outputs[0]] : nullptr;
  return [with, layer, pack, kept, bias = std::vector<float>()]() mutable {
    const bool ready = with.step.packed || (kept && kept->size());
    if (kept) kept->Reserve(layer.PackedFloats() * sizeof(float));
    float *packed = kept ? kept->floats() : with.step.packed ? with.In(1) : with.pool.Shared(layer.PackedFloats());
    if (!ready) pack(1, packed);
    layer.Run(with.pool, with.In(0), packed, EffectiveBias(with, with.step.window.outputs, bias), with.step.clamp,
              with.Out());
  };
}

Task PackTask(const Operands &with) {
  return [with] {
    const Factors &factors = with.step.factors;
    const Panels panels{with.Out(), factors.depth, factors.columns};
    with.pool.Split(
        factors.columns, Panels::kBlock, MovingCost(2.0 * with.Size()), [&](size_t first, size_t end, Scratch &) {
          panels.Columns(first, end - first).Pack(factors.b.At(with.In(0), 0).At(0, first), 0, factors.depth);
        });
  };
}

// A recurrent layer has one of these for each step, so it keeps no more than it reads.
Task ProductTask(const Operands &with) {
  const Step &step = with.step;
  return [factors = step.factors, clamp = step.clamp, packed = step.packed, a = with.inputs[0], b = with.inputs[1],
          bias = step.has_bias ? with.inputs[2] : nullptr, y = with.outputs[0], &pool = with.pool] {
    const Result result{Floats(*y), factors.columns, bias ? Floats(*bias) : nullptr, clamp};
    const auto product = [&](size_t index) {
      return Product{factors.a.At(Floats(*a), index),
                     factors.b.At(Floats(*b), index),
                     factors.rows,
                     factors.depth,
                     factors.columns,
                     result.At(index * factors.rows, 0),
                     packed ? Floats(*b) : nullptr};
    };
    if (factors.count == 1) return product(0).Compute(pool);
    pool.Split(factors.count, 1, factors.count * product(0).cost(), [&](size_t first, size_t end, Scratch &scratch) {
      for (size_t index = first; index < end; ++index) product(index).Compute(scratch);
    });
  };
}

Task CodedProductTask(const Operands &with, const Values &values) {
  return [with, &values] {
    const Step &step = with.step;
    const Factors &factors = step.factors;
    const Result result{with.Out(), factors.columns, step.has_bias ? with.In(2) : nullptr, step.clamp};
    for (size_t index = 0; index < factors.count; ++index) {
      const Product product{factors.a.At(with.In(0), index),   {}, factors.rows, factors.depth, factors.columns,
                            result.At(index * factors.rows, 0)};
      MultiplyCodes(with.pool, product, CodesOf(values, step.inputs[1], *step.scales), factors.b.turned);
    }
  };
}

void SetCoefficients(const Operands &with, size_t channels, const float *gamma, const float *beta, const float *mean,
                     const float *variance) {
  const float epsilon = with.node.attributes[attr::FusedBatchNorm::epsilon];
  float *scales = with.Out(), *shifts = scales + channels;
  for (size_t channel = 0; channel < channels; ++channel) {
    scales[channel] = gamma[channel] / std::sqrt(variance[channel] + epsilon);
    shifts[channel] = beta[channel] - mean[channel] * scales[channel];
  }
}

void BatchMoments(const Operands &with) {
  const Columns shape = with.ColumnsOf(0);
  float *mean = with.Out(3), *variance = with.Out(4), *running_mean = with.In(3), *running_variance = with.In(4);
  ColumnMoments(with.pool, shape, with.In(0), mean, variance);
  SetCoefficients(with, shape.channels, with.In(1), with.In(2), mean, variance);
  std::copy_n(with.In(1), shape.channels, with.Out(1));
  std::copy_n(with.In(2), shape.channels, with.Out(2));
  const float momentum = with.node.attributes[attr::FusedBatchNorm::momentum];
  // As in the library, the running variance of a matrix is the biased one.
  const float correction = with.inputs[0]->rank == 2 ? 1 : shape.rows / std::max(shape.rows - 1.f, 1.f);
  for (size_t channel = 0; channel < shape.channels; ++channel) {
    running_mean[channel] += momentum * (mean[channel] - running_mean[channel]);
    running_variance[channel] += momentum * (variance[channel] * correction - running_variance[channel]);
  }
}

void NormGradientOf(const Operands &with) {
  const Columns shape = with.ColumnsOf(1);
  const float *scales = with.step.clamp == Clamp::kNone ? nullptr : with.In(5);
  const float epsilon = with.node.attributes[attr::BatchNormGrad::epsilon];
  const NormGradient gradient{with.In(0),      with.In(1),  with.In(2),
                              with.In(3),      with.In(4),  epsilon,
                              with.step.clamp, scales,      scales ? scales + shape.channels : nullptr,
                              with.Out(0),     with.Out(1), with.Out(2)};
  gradient.Compute(with.pool, shape);
}

}  // namespace

size_t PackedFloats(const Step &step, const Values &values) {
  if (step.kind == Kind::kProduct) return Panels::Floats(step.factors.depth, step.factors.columns);
  return WithLayer(step, values, [](const auto &layer) { return layer.PackedFloats(); });
}

Task MakeTask(const Step &step, TaskContext &context) {
  const Operands with{step, context.graph.nodes[step.node], context.values.At(step.inputs),
                      context.values.At(step.outputs), context.pool};
  const Window &window = step.window;
  switch (step.kind) {
    case Kind::kPack:
      if (step.factors.count) return PackTask(with);
      [[fallthrough]];
    case Kind::kConvolution:
    case Kind::kInputGradient:
      return WithLayer(step, context.values, [&](const auto &layer) { return ConvolutionTask(with, layer, context); });
    case Kind::kChain:
      return [chain = step.chain, &pool = context.pool] { chain->Run(pool); };
    case Kind::kFilterGradient:
      return [=] {
        (window.depthwise() ? DepthwiseFilterGradient : FilterGradient)(with.pool, window, with.In(0), with.In(1),
                                                                        with.Out());
      };
    case Kind::kProduct:
      return step.scales ? CodedProductTask(with, context.values) : ProductTask(with);
    case Kind::kDecode:
      return [with, &values = context.values] {
        const lite::Tensor *rows = with.inputs.size() > 1 ? with.inputs[1] : nullptr;
        Decode(with.pool, CodesOf(values, with.step.inputs[0], *with.step.scales), rows, *with.outputs[0]);
      };
    case Kind::kMaxPool:
      return [=] { MaxPool(with.pool, window, with.In(0), with.Out()); };
    case Kind::kMaxPoolGradient:
      return [=] { MaxPoolGradient(with.pool, window, with.In(0), with.In(1), with.Out()); };
    case Kind::kBatchMoments:
      return [=] { BatchMoments(with); };
    case Kind::kFixedMoments:
      return [=] { SetCoefficients(with, with.Size() / 2, with.In(0), with.In(1), with.In(2), with.In(3)); };
    case Kind::kScaleAndShift:
      return [=, shape = with.ColumnsOf(0)] {
        ScaleAndShift(with.pool, shape, with.In(0), with.In(1), with.In(1) + shape.channels, with.step.clamp,
                      with.Out());
      };
    case Kind::kNormGradient:
      return [=] { NormGradientOf(with); };
    case Kind::kBias:
      return [=] {
        ScaleAndShift(with.pool, with.ColumnsOf(0), with.In(0), nullptr, with.In(1), with.step.clamp, with.Out());
      };
    case Kind::kBiasGradient:
      return [=, shape = Columns{with.inputs[0]->ElementsNum() / with.Size(), with.Size()}] {
        ColumnSums(with.pool, shape, with.In(0), with.Out());
      };
    case Kind::kBroadcast:
      return [=, permutation = Permutation::Broadcast(ShapeOf(*with.inputs[0]), ShapeOf(*with.outputs[0]))] {
        Permute(with.pool, permutation, with.In(0), with.Out());
      };
    case Kind::kTranspose:
      return
          [=, permutation = Permutation(ShapeOf(*with.inputs[0]), *IntegersOf(context.values, with.node.inputs[1]))] {
            Permute(with.pool, permutation, with.In(0), with.Out());
          };
    case Kind::kPad:
      return [=, widths = *IntegersOf(context.values, step.inputs[1])] {
        const float fill = with.node.attributes[attr::PadFusion::constant_value];
        Pad(with.pool, ShapeOf(*with.inputs[0]), widths, fill, with.In(0), with.Out());
      };
    case Kind::kPick:
      return [=, places = *IntegersOf(context.values, step.inputs[1]),
              axis = IntegersOf(context.values, step.inputs[2])->front()] {
        Pick(with.pool, ShapeOf(*with.inputs[0]), axis, places, with.In(0), with.Out());
      };
    case Kind::kMaskedLoss:
      return [=] { MaskedLoss(with.pool, with.inputs, with.outputs); };
    case Kind::kLibrary:
    case Kind::kCrossEntropy:
    case Kind::kView:
    case Kind::kClamp:  // These four always become chains.
    case Kind::kClampGradient:
    case Kind::kTanh:
    case Kind::kElementwise:
      break;
  }
  return nullptr;
}

}  // namespace bridge
