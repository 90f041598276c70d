// The element-wise parts of one time step of an RNN, a GRU or an LSTM, and their gradients. See kernels/recurrent.h.
#include "tuned/kernels/wide/loops.h"
#include "tuned/simd/math.h"

namespace bridge::BRIDGE_ISA {
namespace {

BRIDGE_INLINE Vector Activate(const MSBridgeActivation &activation, Vector x) {
  if (activation.kind == kMSBridgeSigmoidActivation) return Sigmoid(x);
  if (activation.kind == kMSBridgeTanhActivation) return Tanh(x);
  return Clip(x * activation.slope + activation.offset, {activation.low, activation.high});
}

// Returns the gradient of an activation's input, from that of its output `y`.
BRIDGE_INLINE Vector GradientThrough(const MSBridgeActivation &activation, Vector dy, Vector y) {
  if (activation.kind == kMSBridgeSigmoidActivation) return dy * (y * (1 - y));
  if (activation.kind == kMSBridgeTanhActivation) return dy * (1 - y * y);
  return (y > activation.low) & (y < activation.high) ? dy * activation.slope : Vector{};
}

// One vector's part of any array of units. The last one of an array may be partly filled.
struct Lanes {
  BRIDGE_INLINE Vector Get(const float *array) const { return Load(array + first); }
  BRIDGE_INLINE void Set(float *array, Vector x) const { StoreFirst(array + first, x, count); }
  size_t first, count;
};

template <class Body>
BRIDGE_INLINE void ForLanes(size_t units, Body body) {
  for (size_t first = 0; first < units; first += kLanes) body(Lanes{first, Min(units - first, kLanes)});
}

// Sets y = function(a + b). The main loop takes several vectors at once, to hide the latency of an exponential.
template <class Function>
BRIDGE_INLINE void MapSums(const float *a, const float *b, size_t units, float *y, Function function) {
  constexpr size_t kVectors = 4;
  size_t done = 0;
  for (; done + kVectors * kLanes <= units; done += kVectors * kLanes) {
    Vector results[kVectors];
    UNROLLED_FOR (i, kVectors) results[i] = function(Load(a + done + i * kLanes) + Load(b + done + i * kLanes));
    for (size_t i = 0; i < kVectors; ++i) Store(y + done + i * kLanes, results[i]);
  }
  ForLanes(units - done, [&](Lanes at) { at.Set(y + done, function(at.Get(a + done) + at.Get(b + done))); });
}

// One sample's part of a step's arrays.
struct Sample {
  BRIDGE_INLINE Sample(const CellStep &step, size_t row)
      : units(step.units),
        gates_offset(row * step.cell.kind * units),
        is_running(!step.mask || step.mask[row] != 0),
        gates(step.records + row * step.record_width),
        old_hidden(gates + step.cell.kind * units),
        extra(old_hidden + units),
        hidden(step.hidden + row * units),
        cell_state(step.cell_state + row * units) {}

  BRIDGE_INLINE float *Gate(size_t position) const { return gates + position * units; }
  // Returns the gradient of a new state. At a masked step, all of it goes to the old state.
  BRIDGE_INLINE Vector IfRunning(Vector gradient) const { return is_running ? gradient : Vector{}; }

  size_t units, gates_offset;
  bool is_running;
  float *gates, *old_hidden, *extra, *hidden, *cell_state;
};

enum GruGate { kUpdate, kReset, kGruCandidate };
enum LstmGate { kInput, kOutput, kForget, kLstmCandidate };

// Records the activation of the sum of both projections, for the gate at that position.
BRIDGE_INLINE void ComputeGate(const CellStep &step, const Sample &sample, size_t position,
                               MSBridgeActivation activation) {
  const size_t offset = sample.gates_offset + position * sample.units;
  const float *from_input = step.from_input + offset, *from_state = step.from_state + offset;
  float *gate = sample.Gate(position);
  if (activation.kind == kMSBridgeSigmoidActivation) {
    MapSums(from_input, from_state, sample.units, gate, [](Vector x) { return Sigmoid(x); });
  } else {
    MapSums(from_input, from_state, sample.units, gate, [&](Vector x) { return Activate(activation, x); });
  }
}

BRIDGE_INLINE void AdvanceRnn(const CellStep &step, const Sample &sample) {
  ComputeGate(step, sample, 0, step.cell.activations[0]);
  ForLanes(sample.units, [&](Lanes at) {
    at.Set(sample.old_hidden, at.Get(sample.hidden));
    if (sample.is_running) at.Set(sample.hidden, at.Get(sample.gates));
  });
}

BRIDGE_INLINE void RnnGradient(const CellStep &step, const Sample &sample) {
  ForLanes(sample.units, [&](Lanes at) {
    const Vector dy = sample.IfRunning(at.Get(sample.hidden));
    at.Set(sample.gates, GradientThrough(step.cell.activations[0], dy, at.Get(sample.gates)));
    if (sample.is_running) at.Set(sample.hidden, Vector{});
  });
}

BRIDGE_INLINE void AdvanceGru(const CellStep &step, const Sample &sample) {
  const size_t offset = sample.gates_offset + kGruCandidate * sample.units;
  ForLanes(sample.units, [&](Lanes at) {
    Vector from_state = at.Get(step.from_state + offset);
    if (step.cell.reset_after) {
      at.Set(sample.extra, from_state);
      from_state *= at.Get(sample.Gate(kReset));
    }
    const Vector candidate = Activate(step.cell.activations[1], at.Get(step.from_input + offset) + from_state);
    at.Set(sample.Gate(kGruCandidate), candidate);
    if (sample.is_running)
      at.Set(sample.hidden, candidate + at.Get(sample.Gate(kUpdate)) * (at.Get(sample.hidden) - candidate));
  });
}

BRIDGE_INLINE void GruGradient(const CellStep &step, const Sample &sample) {
  const MSBridgeActivation *activations = step.cell.activations;
  ForLanes(sample.units, [&](Lanes at) {
    const Vector dy = sample.IfRunning(at.Get(sample.hidden));
    const Vector update = at.Get(sample.Gate(kUpdate)), candidate = at.Get(sample.Gate(kGruCandidate));
    const Vector candidate_gradient = GradientThrough(activations[1], dy - dy * update, candidate);
    at.Set(sample.Gate(kGruCandidate), candidate_gradient);
    at.Set(sample.Gate(kUpdate), GradientThrough(activations[0], dy * (at.Get(sample.old_hidden) - candidate), update));
    if (sample.is_running) at.Set(sample.hidden, dy * update);
    if (!step.cell.reset_after) return;
    const Vector reset = at.Get(sample.Gate(kReset));
    at.Set(sample.Gate(kReset), GradientThrough(activations[0], candidate_gradient * at.Get(sample.extra), reset));
    at.Set(sample.extra, candidate_gradient * reset);
  });
}

struct LstmGates {
  BRIDGE_INLINE LstmGates(const CellStep &step, const Sample &sample)
      : input(sample.Gate(step.cell.gate_positions[kInput])),
        output(sample.Gate(step.cell.gate_positions[kOutput])),
        forget(sample.Gate(step.cell.gate_positions[kForget])),
        candidate(sample.Gate(step.cell.gate_positions[kLstmCandidate])) {}
  float *input, *output, *forget, *candidate;
};

BRIDGE_INLINE void AdvanceLstm(const CellStep &step, const Sample &sample) {
  for (int gate = kInput; gate <= kLstmCandidate; ++gate)
    ComputeGate(step, sample, step.cell.gate_positions[gate], step.cell.activations[gate == kLstmCandidate ? 1 : 0]);
  const LstmGates gates(step, sample);
  ForLanes(sample.units, [&](Lanes at) {
    const Vector old_state = at.Get(sample.cell_state);
    at.Set(sample.old_hidden, at.Get(sample.hidden));
    at.Set(sample.extra, old_state);
    if (!sample.is_running) return;
    const Vector state = at.Get(gates.forget) * old_state + at.Get(gates.input) * at.Get(gates.candidate);
    at.Set(sample.cell_state, state);
    at.Set(sample.hidden, at.Get(gates.output) * Activate(step.cell.activations[2], state));
  });
}

BRIDGE_INLINE void LstmGradient(const CellStep &step, const Sample &sample) {
  const MSBridgeActivation *activations = step.cell.activations;
  const LstmGates gates(step, sample);
  ForLanes(sample.units, [&](Lanes at) {
    const Vector input = at.Get(gates.input), output = at.Get(gates.output), forget = at.Get(gates.forget);
    const Vector candidate = at.Get(gates.candidate), old_state = at.Get(sample.extra);
    const Vector activated = Activate(activations[2], forget * old_state + input * candidate);
    const Vector dy = sample.IfRunning(at.Get(sample.hidden));
    const Vector state_gradient =
        sample.IfRunning(at.Get(sample.cell_state)) + GradientThrough(activations[2], dy * output, activated);
    at.Set(gates.input, GradientThrough(activations[0], state_gradient * candidate, input));
    at.Set(gates.output, GradientThrough(activations[0], dy * activated, output));
    at.Set(gates.forget, GradientThrough(activations[0], state_gradient * old_state, forget));
    at.Set(gates.candidate, GradientThrough(activations[1], state_gradient * input, candidate));
    if (!sample.is_running) return;
    at.Set(sample.hidden, Vector{});
    at.Set(sample.cell_state, state_gradient * forget);
  });
}

}  // namespace

void GruGates(const CellStep &arguments) {
  const CellStep step = arguments;
  for (size_t row = 0; row < step.rows; ++row) {
    const Sample sample(step, row);
    for (int gate = kUpdate; gate <= kReset; ++gate) ComputeGate(step, sample, gate, step.cell.activations[0]);
    ForLanes(sample.units, [&](Lanes at) {
      const Vector hidden = at.Get(sample.hidden);
      at.Set(sample.old_hidden, hidden);
      if (!step.cell.reset_after) at.Set(sample.extra, at.Get(sample.Gate(kReset)) * hidden);
    });
  }
}

void AdvanceStates(const CellStep &arguments) {
  const CellStep step = arguments;
  for (size_t row = 0; row < step.rows; ++row) {
    const Sample sample(step, row);
    if (step.cell.kind == kMSBridgeRnn) AdvanceRnn(step, sample);
    if (step.cell.kind == kMSBridgeGru) AdvanceGru(step, sample);
    if (step.cell.kind == kMSBridgeLstm) AdvanceLstm(step, sample);
  }
}

void GateGradients(const CellStep &arguments) {
  const CellStep step = arguments;
  for (size_t row = 0; row < step.rows; ++row) {
    const Sample sample(step, row);
    if (step.cell.kind == kMSBridgeRnn) RnnGradient(step, sample);
    if (step.cell.kind == kMSBridgeGru) GruGradient(step, sample);
    if (step.cell.kind == kMSBridgeLstm) LstmGradient(step, sample);
  }
}

void GruResetGradient(const CellStep &arguments) {
  const CellStep step = arguments;
  for (size_t row = 0; row < step.rows; ++row) {
    const Sample sample(step, row);
    ForLanes(sample.units, [&](Lanes at) {
      const Vector dy = at.Get(step.from_state + row * step.units), reset = at.Get(sample.Gate(kReset));
      at.Set(sample.Gate(kReset), GradientThrough(step.cell.activations[0], dy * at.Get(sample.old_hidden), reset));
      at.Set(sample.hidden, at.Get(sample.hidden) + dy * reset);
    });
  }
}

}  // namespace bridge::BRIDGE_ISA
