#include "tuned/tasks.h"

#include <cmath>

#include "tuned/channels.h"
#include "tuned/convolution.h"
#include "tuned/copying.h"
#include "tuned/depthwise.h"
#include "tuned/lower.h"
#include "tuned/masked_loss.h"
#include "tuned/pooling.h"
#include "tuned/product.h"
#include "tuned/winograd.h"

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
  Pool &pool;
};

// The layer's bias with a folded batch norm applied, padded for the kernels that read whole vectors.
const float *EffectiveBias(const Operands &with, size_t channels, std::vector<float> &bias) {
  const Step &step = with.step;
  if (!step.has_bias && !step.has_norm) return nullptr;
  bias.assign(channels + 16, 0.f);
  if (step.has_bias) std::copy_n(with.In(2), channels, bias.begin());
  const float *norm = Floats(*with.inputs.back());
  for (size_t channel = 0; step.has_norm && channel < channels; ++channel)
    bias[channel] = bias[channel] * norm[channel] + norm[channels + channel];
  return bias.data();
}

template <class Layer>
Task ConvolutionTask(const Operands &with, Layer layer, TaskContext &context) {
  const bool frozen = context.values.IsFrozen(with.step.inputs[1]);
  Buffer *kept = frozen ? &context.frozen_filters[with.step.outputs[0]] : nullptr;
  return [with, layer, kept, bias = std::vector<float>()]() mutable {
    const bool ready = kept && kept->size();
    if (kept) kept->Reserve(layer.PackedFloats() * sizeof(float));
    float *packed = kept ? kept->floats() : with.pool.Shared(layer.PackedFloats());
    if (!ready) layer.Pack(with.pool, with.In(1), with.step.has_norm ? Floats(*with.inputs.back()) : nullptr, packed);
    layer.Run(with.pool, with.In(0), packed, EffectiveBias(with, with.step.window.outputs, bias), with.step.clamp,
              with.Out());
  };
}

Task ProductTask(const Operands &with) {
  return [with, bias = std::vector<float>()]() mutable {
    const Factors &factors = with.step.factors;
    const size_t count = factors.count, rows = factors.rows, depth = factors.depth, columns = factors.columns;
    const Result result{with.Out(), columns, EffectiveBias(with, columns, bias), with.step.clamp};
    const auto product = [&](size_t index) {
      const float *left = with.In(0) + index * factors.a_step, *right = with.In(1) + index * factors.b_step;
      return Product{factors.turn_a ? Matrix{left, 1, rows} : Matrix{left, depth, 1},
                     factors.turn_b ? Matrix{right, 1, depth} : Matrix{right, columns, 1},
                     rows,
                     depth,
                     columns,
                     result.At(index * rows, 0)};
    };
    if (count == 1) return product(0).Compute(with.pool);
    with.pool.Split(count, 1, count * product(0).cost(), [&](size_t first, size_t end, Scratch &scratch) {
      for (size_t index = first; index < end; ++index) product(index).Compute(scratch);
    });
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

// Calls body(a, b, result, count) on stretches of the tensors.
template <class Body>
Task Elementwise(const Operands &with, Body body) {
  return [with, body, size = with.Size()] {
    const float *a = with.In(0), *b = Floats(*with.inputs.back());
    with.pool.Split(size, 64, MovingCost(size), [&](size_t first, size_t end, Scratch &) {
      body(a + first, b + first, with.Out() + first, end - first);
    });
  };
}

ElementFunction *ArithmeticOf(const Operands &with) {
  if (with.node.op != "AddFusion") return with.node.op == "SubFusion" ? ElementSub : ElementMul;
  return with.step.clamp == Clamp::kNone   ? ElementAdd
         : with.step.clamp == Clamp::kRelu ? ElementAddRelu
                                           : ElementAddRelu6;
}

Task ClampGradientTask(const Operands &with) {
  Bounds bounds(with.step.clamp);
  // An output of exactly 6 was clamped, unless the input was exactly 6.
  if (with.step.reads_clamped) bounds.high = std::nextafter(bounds.high, 0.f);
  return Elementwise(with, [bounds](const float *dy, const float *x, float *__restrict dx, size_t count) {
    for (size_t i = 0; i < count; ++i) {
      const float gradient = dy[i];
      dx[i] = (x[i] > bounds.low) & (x[i] <= bounds.high) ? gradient : 0.f;
    }
  });
}

}  // namespace

Task MakeTask(const Step &step, TaskContext &context) {
  const Operands with{step, context.graph.nodes[step.node], context.values.At(step.inputs),
                      context.values.At(step.outputs), context.pool};
  const Window &window = step.window;
  switch (step.kind) {
    case Kind::kConvolution:
    case Kind::kInputGradient: {
      const bool forward = step.kind == Kind::kConvolution;
      if (window.depthwise()) return ConvolutionTask(with, Depthwise(window, forward), context);
      // Filters that train keep the smaller rounding error, which batch norms in training mode amplify.
      if (const auto layer = forward && context.values.IsFrozen(step.inputs[1]) ? Winograd::For(window) : std::nullopt)
        return ConvolutionTask(with, *layer, context);
      return ConvolutionTask(with, Convolution(window, forward ? Convolution::kForward : Convolution::kBackward),
                             context);
    }
    case Kind::kFilterGradient:
      return [=] {
        (window.depthwise() ? DepthwiseFilterGradient : FilterGradient)(with.pool, window, with.In(0), with.In(1),
                                                                        with.Out());
      };
    case Kind::kProduct:
      return ProductTask(with);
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
    case Kind::kClamp:
      return Elementwise(with, [relu = step.clamp == Clamp::kRelu ? Fp32Relu : Fp32Relu6](
                                   const float *x, const float *, float *y, size_t count) { relu(x, count, y); });
    case Kind::kClampGradient:
      return ClampGradientTask(with);
    case Kind::kElementwise:
      return Elementwise(with, ArithmeticOf(with));
    case Kind::kBroadcast:
      return [=, permutation = Permutation::Broadcast(ShapeOf(*with.inputs[0]), ShapeOf(*with.outputs[0]))] {
        Permute(with.pool, permutation, with.In(0), with.Out());
      };
    case Kind::kTranspose:
      return
          [=, permutation = Permutation(ShapeOf(*with.inputs[0]), *IntegersOf(context.values, with.node.inputs[1]))] {
            Permute(with.pool, permutation, with.In(0), with.Out());
          };
    case Kind::kMaskedLoss:
      return [=] { MaskedLoss(with.pool, with.inputs, with.outputs); };
    case Kind::kLibrary:
    case Kind::kCrossEntropy:
    case Kind::kView:
      break;
  }
  return nullptr;
}

}  // namespace bridge
