// One direction of an RNN, GRU or LSTM layer over a whole sequence, forward and backward.
//
// Each time step is a few matmuls and one of the loops of wide/cells.cc. For the backward pass, it writes a *record*
// for each sample: the gates and the states that it started from. Steps are grouped into *blocks* of a few. The *tape*
// has the records of the last blocks, as many as fit a fixed budget. For each earlier block it has only the states at
// its start, from which the backward pass computes that block again.
//
// Threads share the samples, and for the weights' gradients the columns. So no result depends on their number.
#pragma once

#include "session/fused_layers.h"
#include "tuned/kernels/matmul.h"

namespace bridge {

class Recurrent {
 public:
  // The layer must have passed FusedPass::TryInferShapes.
  Recurrent(const Composite &layer, const Values &values);

  Shape PackedShape() const { return {static_cast<int>(PackedFloats(/*is_backward=*/false))}; }
  Shape TapeShape() const;
  double multiplications() const { return 1.0 * steps_ * batch_ * width_ * (features_ + units_); }

  // Brings the weights into the layout in which the forward pass reads them.
  void Pack(float *packed) const;
  // `tape` is null if no backward pass follows.
  void Forward(ThreadPool &pool, float *packed, float *tape) const;
  // This uses up the tape.
  void Backward(ThreadPool &pool, float *packed, float *tape) const;

 private:
  // One of a step's matmuls: `depth` numbers times `columns` rows of a weight, from its row `first_column` on.
  struct Projection {
    recurrent::Operand weights, bias;
    size_t first_column, columns, depth;
    size_t source, gradient;  // Where a record has what is multiplied, if not x, and the gradient of the result.
  };
  // A GRU multiplies for its candidate apart from its gates. The other cells have only the first two projections.
  enum ProjectionIndex { kFromInput, kFromState, kForCandidate };

  struct Block {
    size_t first_time, steps;
  };
  class Samples;

  float *Data(uint32_t id) const { return id == kNoTensor ? nullptr : Floats(values_[id]); }
  float *Operand(recurrent::Operand position) const { return Data(layer_.operands[position]); }
  float *Gradient(recurrent::Operand position) const { return Data(layer_.operand_gradients[position]); }
  size_t StateFloats() const { return batch_ * units_; }

  size_t PackedFloats(bool is_backward) const;
  Panels PanelsOf(float *packed, size_t projection, bool is_backward) const;
  Matrix WeightsOf(const Projection &projection) const;
  Block BlockAt(size_t index) const;
  float *CheckpointOf(float *tape, size_t block) const;
  float *RecordsOf(float *tape, size_t block) const;
  template <class Body>
  void ForSamples(ThreadPool &pool, size_t steps, float *packed, Body body) const;
  void AddBlockGradients(ThreadPool &pool, Block block, const float *records, float *panels, float *sums) const;

  const Composite &layer_;
  const Values &values_;
  size_t steps_, batch_, features_, units_;
  size_t width_;         // The units of all gates together.
  size_t record_width_;  // See CellStep.
  size_t state_count_;
  std::vector<Projection> projections_;
  size_t block_steps_, blocks_;
  size_t recomputed_blocks_;  // So many blocks at the start have no records on the tape.
};

}  // namespace bridge
