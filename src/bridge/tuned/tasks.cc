// Chooses the kernel for each kind of step, and binds the step's tensors and attributes to it. See step.h for the
// order of each kind's inputs.
#include "tuned/tasks.h"

#include <cmath>

#include "tuned/kernels/chain.h"
#include "tuned/kernels/copying.h"
#include "tuned/kernels/kernels.h"
#include "tuned/kernels/recurrent.h"
#include "tuned/kernels/winograd.h"
#include "tuned/passes/queries.h"

namespace bridge {
namespace {

// A step together with its node, its tensors and the threads that will run it.
struct BoundStep {
  // These two return null for an optional tensor that the step lacks.
  float *In(size_t position) const { return position < inputs.size() ? Floats(*inputs[position]) : nullptr; }
  float *Out(size_t position = 0) const { return position < outputs.size() ? Floats(*outputs[position]) : nullptr; }
  // Returns the coefficients of the batch norm that is folded into a convolution, or null.
  const float *Norm() const { return step.has_norm ? Floats(*inputs.back()) : nullptr; }
  size_t OutputSize() const { return outputs[0]->ElementsNum(); }
  ChannelShape ChannelShapeOf(size_t position) const {
    const size_t channels = inputs[position]->dims[inputs[position]->rank - 1];
    return {inputs[position]->ElementsNum() / channels, channels};
  }

  Step step;
  const Node &node;
  Tensors inputs, outputs;
  ThreadPool &pool;
};

// Returns a convolution's bias, with a folded batch norm applied to it, or null. `bias` is the storage for that.
const float *EffectiveBias(const BoundStep &bound, std::vector<float> &bias) {
  const float *own = bound.step.has_bias ? bound.In(2) : nullptr, *norm = bound.Norm();
  if (!norm) return own;
  const size_t channels = bound.step.window.out_channels;
  bias.resize(channels + kMaxLanes);  // The kernels read whole vectors.
  for (size_t i = 0; i < channels; ++i) bias[i] = (own ? own[i] : 0) * norm[i] + norm[channels + i];
  return bias.data();
}

// Calls use(algorithm) with the object that computes a convolution or the gradient of its input. Both classes have
// the same methods: PackedFloats, Pack and Run.
template <class Use>
auto WithAlgorithm(const Step &step, const Values &values, Use use) {
  const Direction direction = step.kind == StepKind::kInputGradient ? Direction::kBackward : Direction::kForward;
  // Winograd's method rounds more, which batch norms in training mode amplify, and it turns a zero into a tiny number
  // that a ReLU may pass. So filters that train use it only for a gradient, and not for a transposed convolution.
  if (step.label == "Conv2DBackpropInputFusion" || HasFrozenFilters(step, values)) {
    if (const auto winograd = Winograd::For(step.window, direction)) return use(*winograd);
  }
  return use(Convolution(step.window, direction, step.batch_invariant));
}

// The packed filters come from the cache of frozen filters, or from a kPack step, or are packed anew at each run.
template <class Algorithm>
Task ConvolutionTask(const BoundStep &bound, Algorithm algorithm, TaskContext &context) {
  if (bound.step.kind == StepKind::kPack)
    return [=] { algorithm.Pack(bound.pool, bound.In(0), bound.Norm(), bound.Out()); };
  Buffer *cache = nullptr;
  if (HasFrozenFilters(bound.step, context.values)) cache = &context.frozen_filters[bound.step.outputs[0]];
  return [bound, algorithm, cache, bias = std::vector<float>()]() mutable {
    const size_t bytes = algorithm.PackedFloats() * sizeof(float);
    const bool must_pack = cache ? cache->size() != bytes : !bound.step.packed;
    if (cache && must_pack) {
      *cache = {};
      cache->Reserve(bytes);
    }
    float *filters = cache ? cache->floats() : bound.In(1);
    if (must_pack && !cache) filters = bound.pool.Workspace(algorithm.PackedFloats());
    if (must_pack) algorithm.Pack(bound.pool, bound.In(1), bound.Norm(), filters);
    algorithm.Run(bound.pool, bound.In(0), filters, EffectiveBias(bound, bias), bound.step.clamp, bound.Out());
  };
}

Task PackMatrixTask(const BoundStep &bound) {
  return [bound] {
    const MatmulShape &matmul = bound.step.matmul;
    const Panels panels{bound.Out(), matmul.depth, matmul.columns};
    const Matrix b = matmul.b.At(bound.In(0), 0);
    const double cost = MemoryCost(2.0 * bound.OutputSize());
    bound.pool.ForRanges(matmul.columns, Panels::kBlock, cost, [&](size_t first, size_t end, Scratch &) {
      panels.ColumnBlock(first, end - first).Pack(b.At(0, first), 0, matmul.depth);
    });
  };
}

// Returns an int8 weight as a matrix, with all axes but the first flattened into columns.
Int8Matrix Int8MatrixOf(const lite::Tensor &weight, Int8Scales scales, const Values &values) {
  const auto *data = static_cast<const int8_t *>(weight.data);
  const size_t rows = weight.dims[0];
  return {data, rows, weight.ElementsNum() / rows, Floats(values[scales.id]), scales.per_row, scales.dense};
}

// A recurrent layer that runs as its nodes has a matmul for each time step, so the task captures only what it reads,
// not the step.
Task MatmulTask(const BoundStep &bound, const Values &values) {
  const Step &step = bound.step;
  return [shape = step.matmul, clamp = step.clamp, packed = step.packed, batch_invariant = step.batch_invariant,
          a = bound.inputs[0], b = bound.inputs[1], bias = step.has_bias ? bound.inputs[2] : nullptr,
          y = bound.outputs[0], scales = step.scales, &values, &pool = bound.pool] {
    const MatmulOutput result{Floats(*y), shape.columns, bias ? Floats(*bias) : nullptr, clamp};
    const auto matmul_at = [&](size_t index) {
      return Matmul{
          shape.a.At(Floats(*a), index),    shape.b.At(Floats(*b), index), shape.rows,     shape.depth, shape.columns,
          result.At(index * shape.rows, 0), packed ? Floats(*b) : nullptr, batch_invariant};
    };
    if (scales) {
      for (size_t index = 0; index < shape.count; ++index)
        MultiplyInt8(pool, matmul_at(index), Int8MatrixOf(*b, *scales, values), shape.b.transposed);
      return;
    }
    if (shape.count == 1) return matmul_at(0).Compute(pool);
    pool.ForRanges(shape.count, 1, shape.count * matmul_at(0).cost(), [&](size_t first, size_t end, Scratch &scratch) {
      for (size_t index = first; index < end; ++index) matmul_at(index).Compute(scratch);
    });
  };
}

// Writes a batch norm as y = x * scale + shift: the step's first output gets the scales, then the shifts.
void SetCoefficients(const BoundStep &bound, size_t channels, const float *gamma, const float *beta, const float *mean,
                     const float *variance) {
  const float epsilon = bound.node.attributes[attr::FusedBatchNorm::epsilon];
  float *scales = bound.Out(), *shifts = scales + channels;
  for (size_t channel = 0; channel < channels; ++channel) {
    scales[channel] = gamma[channel] / std::sqrt(variance[channel] + epsilon);
    shifts[channel] = beta[channel] - mean[channel] * scales[channel];
  }
}

// Computes the statistics of a batch norm in training mode, and updates the running ones in place.
void RunBatchMoments(const BoundStep &bound) {
  const ChannelShape shape = bound.ChannelShapeOf(0);
  float *mean = bound.Out(3), *variance = bound.Out(4);
  float *running_mean = bound.In(3), *running_variance = bound.In(4);
  ColumnMoments(bound.pool, shape, bound.In(0), mean, variance);
  SetCoefficients(bound, shape.channels, bound.In(1), bound.In(2), mean, variance);
  // The node's outputs 1 and 2 are copies of gamma and beta.
  std::copy_n(bound.In(1), shape.channels, bound.Out(1));
  std::copy_n(bound.In(2), shape.channels, bound.Out(2));
  const float momentum = bound.node.attributes[attr::FusedBatchNorm::momentum];
  // As in the library, the running variance is the unbiased one, unless the input is a matrix.
  const float correction = bound.inputs[0]->rank == 2 ? 1 : shape.rows / std::max(shape.rows - 1.f, 1.f);
  for (size_t channel = 0; channel < shape.channels; ++channel) {
    running_mean[channel] += momentum * (mean[channel] - running_mean[channel]);
    running_variance[channel] += momentum * (variance[channel] * correction - running_variance[channel]);
  }
}

// A feed moves the data of x.
void RunNormGradient(const BoundStep &bound, const Feed &feed = {}) {
  const ChannelShape shape = bound.ChannelShapeOf(1);
  const float epsilon = bound.node.attributes[attr::BatchNormGrad::epsilon];
  const float *scale = bound.step.clamp == kNoClamp ? nullptr : bound.In(5);
  const float *shift = scale ? scale + shape.channels : nullptr;
  // The step has its inputs and its outputs in the order of these fields.
  NormGradient gradient{bound.In(0),      bound.In(1), bound.In(2), bound.In(3),  bound.In(4),  epsilon,
                        bound.step.clamp, scale,       shift,       bound.Out(0), bound.Out(1), bound.Out(2)};
  const auto feed_and_follow = [&](size_t first, size_t end) {
    feed(first, end);
    gradient.x = bound.In(1);
  };
  gradient.Compute(bound.pool, shape, feed ? Feed(feed_and_follow) : Feed());
}

BoundStep Bind(const Step &step, TaskContext &context) {
  return {step, context.graph.nodes[step.node], context.values.At(step.inputs), context.values.At(step.outputs),
          context.pool};
}

// A slice has at least so many pixels, and starts at a multiple. A convolution then cuts it into the same matmuls as it
// cuts all pixels into, which gives the same bits.
constexpr size_t kSlicePixels = 768;

size_t PixelsOf(const Step &step) { return step.window.batch * step.window.output_pixels(); }

// Returns a pointwise convolution that computes that many pixels.
Convolution ForPixels(Window window, size_t pixels) {
  window.batch = window.full_batch = pixels;
  window.y = window.x = {1, 1, 1, 1, 1, 0};
  return Convolution(window, Direction::kForward, /*batch_invariant=*/false);
}

}  // namespace

size_t PackedFloats(const Step &step, const Values &values) {
  if (step.kind == StepKind::kMatmul) return Panels::Floats(step.matmul.depth, step.matmul.columns);
  return WithAlgorithm(step, values, [](const auto &algorithm) { return algorithm.PackedFloats(); });
}

Task MakeTask(const Step &step, TaskContext &context) {
  const BoundStep bound = Bind(step, context);
  const Values &values = context.values;
  const Window &window = step.window;
  const auto integers = [&](size_t position) { return IntegerInput(values, bound.node, position); };
  switch (step.kind) {
    case StepKind::kPack:
      if (step.matmul.count) return PackMatrixTask(bound);
      [[fallthrough]];  // It packs a convolution's filters.
    case StepKind::kConvolution:
    case StepKind::kInputGradient:
      return WithAlgorithm(step, values,
                           [&](const auto &algorithm) { return ConvolutionTask(bound, algorithm, context); });
    case StepKind::kChain:
      return [chain = step.chain, &pool = context.pool] { chain->Run(pool); };
    case StepKind::kFilterGradient:
      return [=] { FilterGradient(bound.pool, window, bound.In(0), bound.In(1), bound.Out()); };
    case StepKind::kMatmul:
      return MatmulTask(bound, values);
    case StepKind::kDequantize:
      return [bound, &values] {
        const Int8Matrix weight = Int8MatrixOf(*bound.inputs[0], *bound.step.scales, values);
        DequantizeRows(bound.pool, weight, bound.inputs.size() > 1 ? bound.inputs[1] : nullptr, bound.Out());
      };
    case StepKind::kMaxPool:
      return [=] { MaxPool(bound.pool, window, bound.In(0), bound.Out()); };
    case StepKind::kMaxPoolGradient:
      return [=] { MaxPoolGradient(bound.pool, window, bound.In(0), bound.In(1), bound.Out()); };
    case StepKind::kBatchMoments:
      return [=] { RunBatchMoments(bound); };
    case StepKind::kFixedMoments:
      return
          [=] { SetCoefficients(bound, bound.OutputSize() / 2, bound.In(0), bound.In(1), bound.In(2), bound.In(3)); };
    case StepKind::kScaleAndShift:
    case StepKind::kBias:
      return [=, shape = bound.ChannelShapeOf(0)] {
        const float *scale = bound.step.kind == StepKind::kBias ? nullptr : bound.In(1);
        const float *shift = scale ? scale + shape.channels : bound.In(1);
        ScaleAndShift(bound.pool, shape, bound.In(0), scale, shift, bound.step.clamp, bound.Out());
      };
    case StepKind::kNormGradient:
      return [=] { RunNormGradient(bound); };
    case StepKind::kBiasGradient:
      return [=, shape = ChannelShape{bound.inputs[0]->ElementsNum() / bound.OutputSize(), bound.OutputSize()}] {
        ColumnSums(bound.pool, shape, bound.In(0), bound.Out());
      };
    case StepKind::kBroadcast:
    case StepKind::kTranspose: {
      const StridedView x = StridedView::Contiguous(values, step.inputs[0]);
      const Shape dims = ShapeOf(values[x.id]);
      const auto view = step.kind == StepKind::kTranspose ? x.Transposed(dims, integers(1))
                                                          : x.Broadcast(dims, ShapeOf(*bound.outputs[0]));
      return [=, axes = view->axes] { Permute(bound.pool, axes, bound.In(0), bound.Out()); };
    }
    case StepKind::kPad:
      return [=, widths = integers(1)] {
        const float fill = bound.node.attributes[attr::PadFusion::constant_value];
        Pad(bound.pool, ShapeOf(*bound.inputs[0]), widths, fill, bound.In(0), bound.Out());
      };
    case StepKind::kGather:
      return [=, indices = integers(1), axis = integers(2)[0]] {
        Gather(bound.pool, ShapeOf(*bound.inputs[0]), axis, indices, bound.In(0), bound.Out());
      };
    case StepKind::kSampleLosses:
      return [=] {
        const int *labels = static_cast<const int *>(bound.inputs[1]->data);
        SampleLosses(bound.pool, *bound.inputs[0], labels, bound.Out(), bound.Out(1));
      };
    case StepKind::kScaleSamples:
      return [=] { ScaleSamples(bound.pool, *bound.inputs[0], *bound.inputs[1]); };
    case StepKind::kPackRecurrent:
      return [=, layer = Recurrent(*step.layer, values)] { layer.Pack(bound.Out()); };
    case StepKind::kRecurrent:  // The tape follows the results, if there is one.
      return [=, layer = Recurrent(*step.layer, values), tape = Present(step.layer->results).size()] {
        layer.Forward(bound.pool, bound.In(0), bound.Out(tape));
      };
    case StepKind::kRecurrentGradient:
      return [=, layer = Recurrent(*step.layer, values)] { layer.Backward(bound.pool, bound.In(0), bound.In(1)); };
    default:  // The plan runs the node itself. Clamps, tanh and additions have become chains by now.
      return nullptr;
  }
}

bool CanFeed(const Step &feeder, const Step &step, uint32_t input, const Values &values) {
  constexpr size_t kMinPixels = 16 * kSlicePixels, kMinChannels = 8;
  const Window &window = feeder.window;
  if (feeder.kind != StepKind::kConvolution || !window.pointwise() || window.groups > 1) return false;
  if (PixelsOf(feeder) < kMinPixels || window.out_channels < std::max(kMinChannels, 2 * window.in_channels))
    return false;
  if (step.chain) return step.chain->ReadsInOrder(values[input]);
  return step.kind == StepKind::kNormGradient && input == step.inputs[1] && input == feeder.outputs[0];
}

size_t FeedBytes(const Step &feeder) {
  return (PixelsOf(feeder) / (kMinSlices - 1) + 3 * kSlicePixels) * feeder.window.out_channels * sizeof(float);
}

Task MakeFedTask(const Step &feeder, const Step &step, uint32_t input, TaskContext &context) {
  return [source = Bind(feeder, context), bound = Bind(step, context), &operand = context.values[input]] {
    const Window &window = source.step.window;
    const size_t pixels = PixelsOf(source.step), channels = window.out_channels;
    // The pool's workspace is in use by the step that is fed.
    const Convolution whole = ForPixels(window, pixels);
    const Buffer packed(source.step.packed ? 0 : whole.PackedFloats() * sizeof(float));
    float *const filters = source.step.packed ? source.In(1) : packed.floats();
    if (!source.step.packed) whole.Pack(source.pool, source.In(1), source.Norm(), filters);
    std::vector<float> bias_storage;
    const float *bias = EffectiveBias(source, bias_storage);
    float *const slice = Floats(operand);
    const Feed feed = [&](size_t first_float, size_t end_float) {
      const size_t first = std::min(first_float / channels, pixels - kSlicePixels) / kSlicePixels * kSlicePixels;
      const size_t count = std::min(RoundUp(CeilDiv(end_float, channels), kSlicePixels), pixels) - first;
      Require(count * channels * sizeof(float) <= FeedBytes(source.step), kMSStatusLiteError, "a slice is too large");
      const float *from = source.In(0) + first * window.in_channels;
      ForPixels(window, count).Run(source.pool, from, filters, bias, source.step.clamp, slice);
      operand.data = slice - first * channels;
    };
    if (bound.step.chain) return bound.step.chain->Run(bound.pool, feed);
    RunNormGradient(bound, feed);
  };
}

}  // namespace bridge
