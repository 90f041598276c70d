// Walks through a recurrent layer's time steps, and keeps its tape.
#include "tuned/kernels/recurrent.h"

#include "tuned/kernels/copying.h"
#include "tuned/kernels/wide/loops.h"

namespace bridge {
namespace {

using namespace recurrent;

constexpr size_t kMaxRecordBytes = 48 << 20;  // The budget of a tape. Computing a step again adds a third to its time.
// A block has enough records to give the matmuls of the weights' gradients some depth, and few enough to stay cached.
constexpr size_t kMinBlockSteps = 8, kMinBlockRecords = 96;
// With few samples, the inputs of several steps are projected at once, so that the weights serve this many rows.
constexpr size_t kProjectedRows = 24;
constexpr size_t kTileRows = 6;

// A tensor that the layer does not have is null, and so is any part of it.
float *PartOf(float *data, size_t offset) { return data ? data + offset : nullptr; }

void CopyOrClear(const float *from, size_t count, float *to) {
  if (from) {
    std::copy_n(from, count, to);
  } else {
    std::fill_n(to, count, 0.f);
  }
}

void AddTo(float *__restrict sums, const float *__restrict terms, size_t count) {
  for (size_t i = 0; i < count; ++i) sums[i] += terms[i];
}

}  // namespace

// Takes some samples through the steps, on one thread. Its methods take the arrays of the whole batch.
class Recurrent::Samples {
 public:
  Samples(const Recurrent &layer, size_t first, size_t count, float *packed, Scratch &scratch)
      : layer_(layer),
        cell_(layer.layer_.cell),
        first_(first),
        count_(count),
        units_(layer.units_),
        // Only the rows of the whole batch are evenly spaced from one step to the next.
        projected_steps_(count == layer.batch_ ? CeilDiv(kProjectedRows, count) : 1),
        packed_(packed),
        dropout_mask_(PartOf(layer.Operand(kDropoutMask), first * units_)) {
    const size_t gate_floats = count * layer.width_, state_floats = RoundUp(count * units_, kLineFloats);
    from_input_ = scratch.Floats(Scratch::kImage, (projected_steps_ + 1) * gate_floats + count * layer.record_width_);
    from_state_ = from_input_ + projected_steps_ * gate_floats;
    unkept_records_ = from_state_ + gate_floats;
    hidden_ = scratch.Floats(Scratch::kColumns, 3 * state_floats);
    cell_state_ = hidden_ + state_floats;
    spare_state_ = cell_state_ + state_floats;
  }

  // In these two, a null state counts as zeros, or is not wanted.
  void LoadStates(float *hidden, float *cell_state) {
    CopyOrClear(PartOf(hidden, first_ * units_), count_ * units_, hidden_);
    CopyOrClear(PartOf(cell_state, first_ * units_), count_ * units_, cell_state_);
  }

  void SaveStates(float *hidden, float *cell_state) const {
    if (hidden) std::copy_n(hidden_, count_ * units_, hidden + first_ * units_);
    if (cell_state) std::copy_n(cell_state_, count_ * units_, cell_state + first_ * units_);
  }

  // Returns the part of a checkpoint that follows the hidden state, if there is one.
  float *CellStateIn(float *checkpoint) const {
    return cell_.kind == kMSBridgeLstm ? checkpoint + layer_.StateFloats() : nullptr;
  }

  // Advances the states through the block. It writes the block's `records` and the layer's `sequence`, unless null.
  void RunForward(Block block, float *records, float *sequence) {
    for (size_t done = 0; done < block.steps; done += projected_steps_) {
      const size_t steps = std::min(projected_steps_, block.steps - done);
      const Block projected{cell_.reverse ? TimeOf(block, done + steps - 1) : TimeOf(block, done), steps};
      const float *x = layer_.Operand(kX) + RowOf(projected.first_time) * layer_.features_;
      Project(kFromInput, x, layer_.features_, steps * count_, from_input_);
      for (size_t index = 0; index < steps; ++index) {
        const size_t time = TimeOf(projected, index);
        CellStep step = StepAt(time, records ? RecordsAt(block, records, time) : unkept_records_);
        step.from_input = from_input_ + (time - projected.first_time) * count_ * layer_.width_;
        StepForward(step);
        if (sequence) std::copy_n(hidden_, count_ * units_, sequence + RowOf(time) * units_);
      }
    }
  }

  // Takes the gradients of the states back through the block, and leaves those of the gates in its records.
  void RunBackward(Block block, float *records, float *panels) {
    const float *sequence_gradient = layer_.Data(layer_.layer_.result_gradients[kSequence]);
    for (size_t index = block.steps; index-- > 0;) {
      const size_t time = TimeOf(block, index);
      if (sequence_gradient) AddTo(hidden_, sequence_gradient + RowOf(time) * units_, count_ * units_);
      StepBackward(StepAt(time, RecordsAt(block, records, time)), panels);
    }
  }

 private:
  size_t TimeOf(Block block, size_t index) const {
    return block.first_time + (cell_.reverse ? block.steps - 1 - index : index);
  }
  // Returns the row of the first sample at that time, in an array of time by batch rows.
  size_t RowOf(size_t time) const { return time * layer_.batch_ + first_; }
  float *RecordsAt(Block block, float *records, size_t time) const {
    return records + RowOf(time - block.first_time) * layer_.record_width_;
  }

  CellStep StepAt(size_t time, float *records) const {
    const float *mask = PartOf(layer_.Operand(kMask), RowOf(time));
    return {cell_, count_, units_, layer_.record_width_, mask, nullptr, from_state_, records, hidden_, cell_state_};
  }

  // Multiplies each sample's `units_` numbers by the dropout mask, if there is one.
  void ApplyDropout(float *states, size_t stride) const {
    for (size_t row = 0; dropout_mask_ && row < count_; ++row) {
      for (size_t unit = 0; unit < units_; ++unit) states[row * stride + unit] *= dropout_mask_[row * units_ + unit];
    }
  }

  // Writes the projection of `rows` rows of `source` to its columns of `gates`.
  void Project(ProjectionIndex index, const float *source, size_t stride, size_t rows, float *gates) const {
    const Projection &projection = layer_.projections_[index];
    const MatmulOutput result{gates, layer_.width_, layer_.Operand(projection.bias)};
    Multiply(source, stride, rows, layer_.PanelsOf(packed_, index, /*is_backward=*/false), 0, projection.depth,
             result.At(0, projection.first_column));
  }

  // Writes the gradient of the state that a projection has multiplied to `spare_state_`.
  void ProjectBack(ProjectionIndex index, const float *records, float *panels) const {
    const Projection &projection = layer_.projections_[index];
    Multiply(records + projection.gradient, layer_.record_width_, count_,
             layer_.PanelsOf(panels, index, /*is_backward=*/true), 0, projection.columns, {spare_state_, units_});
    ApplyDropout(spare_state_, units_);
  }

  void StepForward(const CellStep &step) const {
    const float *state = hidden_;
    if (dropout_mask_) {
      std::copy_n(hidden_, count_ * units_, spare_state_);
      ApplyDropout(spare_state_, units_);
      state = spare_state_;
    }
    Project(kFromState, state, units_, count_, from_state_);
    if (cell_.kind == kMSBridgeGru) {
      BRIDGE_WIDEST(GruGates)(step);
      if (cell_.reset_after) {
        Project(kForCandidate, state, units_, count_, from_state_);
      } else {
        float *reset_state = step.records + layer_.projections_[kForCandidate].source;
        ApplyDropout(reset_state, layer_.record_width_);
        Project(kForCandidate, reset_state, layer_.record_width_, count_, from_state_);
      }
    }
    BRIDGE_WIDEST(AdvanceStates)(step);
  }

  void StepBackward(CellStep step, float *panels) const {
    BRIDGE_WIDEST(GateGradients)(step);
    if (cell_.kind == kMSBridgeGru) {
      ProjectBack(kForCandidate, step.records, panels);
      if (cell_.reset_after) {
        AddTo(hidden_, spare_state_, count_ * units_);
      } else {
        step.from_state = spare_state_;
        BRIDGE_WIDEST(GruResetGradient)(step);
      }
    }
    ProjectBack(kFromState, step.records, panels);
    AddTo(hidden_, spare_state_, count_ * units_);
    // From here on only the weights' gradient reads the recorded state, and it needs what the weights have met.
    ApplyDropout(step.records + layer_.projections_[kFromState].source, layer_.record_width_);
  }

  const Recurrent &layer_;
  const MSBridgeCell &cell_;
  const size_t first_, count_, units_, projected_steps_;
  float *const packed_;
  const float *const dropout_mask_;
  float *from_input_, *from_state_, *unkept_records_, *spare_state_;
  float *hidden_, *cell_state_;  // The states, or in the backward pass their gradients.
};

Recurrent::Recurrent(const Composite &layer, const Values &values) : layer_(layer), values_(values) {
  const lite::Tensor &x = values[layer.operands[kX]];
  const MSBridgeCell &cell = layer.cell;
  steps_ = x.dims[0];
  batch_ = x.dims[1];
  features_ = x.dims[2];
  units_ = values[layer.operands[kStateWeights]].dims[1];
  width_ = cell.kind * units_;
  state_count_ = cell.kind == kMSBridgeLstm ? 2 : 1;
  const size_t recorded_hidden = width_, recorded_extra = width_ + units_;
  record_width_ = cell.kind == kMSBridgeRnn ? recorded_extra : recorded_extra + units_;

  const size_t gate_columns = cell.kind == kMSBridgeGru ? 2 * units_ : width_;
  projections_ = {{kInputWeights, kBias, 0, width_, features_, 0, 0},
                  {kStateWeights, kStateBias, 0, gate_columns, units_, recorded_hidden, 0}};
  if (cell.kind == kMSBridgeGru) {
    const size_t source = cell.reset_after ? recorded_hidden : recorded_extra;
    const size_t gradient = cell.reset_after ? recorded_extra : gate_columns;
    projections_.push_back({kStateWeights, kStateBias, gate_columns, units_, units_, source, gradient});
  }

  block_steps_ = std::min(steps_, std::max(kMinBlockSteps, kMinBlockRecords / batch_));
  blocks_ = CeilDiv(steps_, block_steps_);
  const size_t block_bytes = block_steps_ * batch_ * record_width_ * sizeof(float);
  recomputed_blocks_ = blocks_ - std::clamp<size_t>(kMaxRecordBytes / block_bytes, 1, blocks_);
}

Shape Recurrent::TapeShape() const {
  const size_t states_in_block = block_steps_ * record_width_ / units_;
  const size_t states = recomputed_blocks_ * state_count_ + (blocks_ - recomputed_blocks_) * states_in_block;
  return {static_cast<int>(states), static_cast<int>(batch_), static_cast<int>(units_)};
}

// Blocks are numbered in the order in which the forward pass runs them.
Recurrent::Block Recurrent::BlockAt(size_t index) const {
  const size_t done = index * block_steps_, steps = std::min(block_steps_, steps_ - done);
  return {layer_.cell.reverse ? steps_ - done - steps : done, steps};
}

float *Recurrent::CheckpointOf(float *tape, size_t block) const { return tape + block * state_count_ * StateFloats(); }

// A block that is computed again takes the place of the first one that was kept, which is used up by then.
float *Recurrent::RecordsOf(float *tape, size_t block) const {
  const size_t place = std::max(block, recomputed_blocks_) - recomputed_blocks_;
  return CheckpointOf(tape, recomputed_blocks_) + place * block_steps_ * batch_ * record_width_;
}

// The forward pass multiplies by the transposed weights, and the backward pass by the weights as they are stored.
Panels Recurrent::PanelsOf(float *packed, size_t projection, bool is_backward) const {
  Panels panels{packed, 0, 0};
  for (size_t index = 0; index <= projection; ++index) {
    panels.data += Panels::Floats(panels.depth, panels.columns);
    panels.depth = projections_[index].depth;
    panels.columns = projections_[index].columns;
    if (is_backward) std::swap(panels.depth, panels.columns);
  }
  return panels;
}

size_t Recurrent::PackedFloats(bool is_backward) const {
  size_t floats = 0;
  for (const Projection &projection : projections_) {
    floats += is_backward ? Panels::Floats(projection.columns, projection.depth)
                          : Panels::Floats(projection.depth, projection.columns);
  }
  return floats;
}

Matrix Recurrent::WeightsOf(const Projection &projection) const {
  return Matrix{Operand(projection.weights), projection.depth, 1}.At(projection.first_column, 0);
}

void Recurrent::Pack(float *packed) const {
  for (size_t index = 0; index < projections_.size(); ++index) {
    const Panels panels = PanelsOf(packed, index, /*is_backward=*/false);
    panels.Pack(WeightsOf(projections_[index]).Transposed(), 0, panels.depth);
  }
}

// Calls body(samples) for each thread's share of the batch. `steps` tells how much work that is.
template <class Body>
void Recurrent::ForSamples(ThreadPool &pool, size_t steps, float *packed, Body body) const {
  const double cost = MatmulCost(multiplications() / steps_ * steps);
  const size_t share = RoundUp(CeilDiv(batch_, pool.ThreadsFor(cost)), kTileRows);
  pool.ForEach(CeilDiv(batch_, share), cost, [&](size_t task, Scratch &scratch) {
    Samples samples(*this, task * share, std::min(share, batch_ - task * share), packed, scratch);
    body(samples);
  });
}

void Recurrent::Forward(ThreadPool &pool, float *packed, float *tape) const {
  ForSamples(pool, steps_, packed, [&](Samples &samples) {
    samples.LoadStates(Operand(kHidden), Operand(kCellState));
    for (size_t block = 0; block < blocks_; ++block) {
      float *records = nullptr;
      if (tape && block < recomputed_blocks_) {
        float *checkpoint = CheckpointOf(tape, block);
        samples.SaveStates(checkpoint, samples.CellStateIn(checkpoint));
      } else if (tape) {
        records = RecordsOf(tape, block);
      }
      samples.RunForward(BlockAt(block), records, Data(layer_.results[kSequence]));
    }
    samples.SaveStates(Data(layer_.results[kLastHidden]), Data(layer_.results[kLastCellState]));
  });
}

// Computes the block's part of the gradient of x, and adds its parts to the gradients of the biases and the weights.
// Those of the weights are summed in `sums`, transposed and one after the other, which spares transposing the records.
void Recurrent::AddBlockGradients(ThreadPool &pool, Block block, const float *records, float *panels,
                                  float *sums) const {
  const size_t rows = block.steps * batch_, x_offset = block.first_time * batch_ * features_;
  const Matrix recorded{records, record_width_, 1};
  if (float *x_gradient = Gradient(kX)) {
    float *weights = PanelsOf(panels, kFromInput, /*is_backward=*/true).data;
    Matmul{recorded, {}, rows, width_, features_, {x_gradient + x_offset, features_}, weights}.Compute(pool);
  }
  for (const Projection &projection : projections_) {
    const Matrix gates = recorded.At(0, projection.gradient);
    if (Gradient(projection.weights)) {
      const Matrix source = projection.weights == kInputWeights ? Matrix{Operand(kX) + x_offset, features_, 1}
                                                                : recorded.At(0, projection.source);
      Matmul matmul{source.Transposed(), gates, projection.depth, rows, projection.columns, {sums, projection.columns}};
      matmul.result.accumulate = true;
      matmul.Compute(pool);
    }
    sums += projection.depth * projection.columns;
    float *bias_gradient = PartOf(Gradient(projection.bias), projection.first_column);
    for (size_t row = 0; bias_gradient && row < rows; ++row)
      AddTo(bias_gradient, gates.At(row, 0).data, projection.columns);
  }
}

void Recurrent::Backward(ThreadPool &pool, float *packed, float *tape) const {
  const size_t panel_floats = PackedFloats(/*is_backward=*/true), weight_floats = width_ * (features_ + units_);
  float *const panels = pool.Workspace(panel_floats + weight_floats + 2 * StateFloats());
  float *sums = panels + panel_floats;
  float *const hidden_gradient = sums + weight_floats;
  float *const cell_gradient = hidden_gradient + StateFloats();
  for (size_t index = Gradient(kX) ? kFromInput : kFromState; index < projections_.size(); ++index)
    PanelsOf(panels, index, /*is_backward=*/true).Pack(WeightsOf(projections_[index]), 0, projections_[index].columns);
  std::fill_n(sums, weight_floats, 0.f);
  for (float *bias_gradient : {Gradient(kBias), Gradient(kStateBias)}) {
    if (bias_gradient) std::fill_n(bias_gradient, width_, 0.f);
  }
  CopyOrClear(Data(layer_.result_gradients[kLastHidden]), StateFloats(), hidden_gradient);
  CopyOrClear(Data(layer_.result_gradients[kLastCellState]), StateFloats(), cell_gradient);

  for (size_t index = blocks_; index-- > 0;) {
    const Block block = BlockAt(index);
    float *records = RecordsOf(tape, index);
    ForSamples(pool, block.steps, packed, [&](Samples &samples) {
      if (index < recomputed_blocks_) {
        float *checkpoint = CheckpointOf(tape, index);
        samples.LoadStates(checkpoint, samples.CellStateIn(checkpoint));
        samples.RunForward(block, records, /*sequence=*/nullptr);
      }
      samples.LoadStates(hidden_gradient, cell_gradient);
      samples.RunBackward(block, records, panels);
      samples.SaveStates(hidden_gradient, cell_gradient);
    });
    AddBlockGradients(pool, block, records, panels, sums);
  }

  if (float *gradient = Gradient(kHidden)) std::copy_n(hidden_gradient, StateFloats(), gradient);
  if (float *gradient = Gradient(kCellState)) std::copy_n(cell_gradient, StateFloats(), gradient);
  for (const Projection &projection : projections_) {
    if (float *gradient = PartOf(Gradient(projection.weights), projection.first_column * projection.depth))
      Transpose(sums, projection.columns, projection.depth, projection.columns, gradient, projection.depth);
    sums += projection.depth * projection.columns;
  }
}

}  // namespace bridge
