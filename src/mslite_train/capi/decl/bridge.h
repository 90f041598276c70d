// What the bridge adds to upstream's functions. Only the seed and the sizes change a result.

// Why the last failed call on this thread failed.
const char *MSBridgeLastError(void);

// The instruction sets that the bundled libraries need and this CPU lacks, or "". It lives in libmslite_probe.so,
// because merely loading the others would end the process.
const char *MSBridgeMissingInstructions(void);

// Loads the bridge from that path for good, and keeps the process's resident memory low meanwhile. After a failure,
// dlopen fails again and says why. It is in libmslite_probe.so too.
void MSBridgePreload(const char *path);

// Until the guard that this returns is released, reading the mapping of a file that has been cut short gives zeros in
// place of SIGBUS, and counts as a fault. It returns -1 if there are too many guards. These three are in
// libmslite_probe.so too.
int MSBridgeGuardMapping(void *start, size_t size);
bool MSBridgeMappingFaulted(int guard);
void MSBridgeReleaseGuard(int guard);

// Whether the last run failed after it had begun to update the weights. Any other run that fails changes nothing.
bool MSBridgeStepWasPartial(MSModelHandle model);

// Whether a train build from this context rewrites its graph in memory to run faster. It does, unless this says no or
// the environment has MSLITE_TUNE=0. Results differ by rounding only.
void MSBridgeSetTuning(MSContextHandle context, bool tune);

// Has an inference build from this context use the tuned plan too, in place of the library's scheduler. Its graph needs
// fixed shapes and no control flow, and cannot be resized.
void MSBridgeTuneInference(MSContextHandle context);

// A train build from this context takes the constant of that name from `data`, whatever its file holds. The memory has
// to outlast the model, and to be readable for 320 bytes past its end. Several models may share it.
void MSBridgeLendConstant(MSContextHandle context, const char *name, void *data, size_t size);

// A train build from this context uses the very memory in which `model` has the constant of that name, whatever its
// file holds. A step of either model changes it for both. The memory lasts as long as one of them does.
MSStatus MSBridgeShareConstant(MSContextHandle context, const char *name, MSModelHandle model);

typedef enum MSBridgeCompositeKind {
  kMSBridgeRecurrent,
  kMSBridgeCrossEntropy,
  kMSBridgeTanh,
  kMSBridgeMaxPool,
  kMSBridgeInt8Weight,
  kMSBridgeFeature
} MSBridgeCompositeKind;

// Each value is the cell's number of gates.
typedef enum MSBridgeCellKind { kMSBridgeRnn = 1, kMSBridgeGru = 3, kMSBridgeLstm = 4 } MSBridgeCellKind;

typedef enum MSBridgeActivationKind {
  kMSBridgeSigmoidActivation,
  kMSBridgeTanhActivation,
  kMSBridgeRampActivation
} MSBridgeActivationKind;

// A ramp, such as ReLU or a hard sigmoid, is x * slope + offset, clipped to the range from low to high.
typedef struct MSBridgeActivation {
  MSBridgeActivationKind kind;
  float slope, offset, low, high;
} MSBridgeActivation;

// One time step of a recurrent layer, as ONNX defines it. A GRU's gates are update, reset and candidate.
typedef struct MSBridgeCell {
  MSBridgeCellKind kind;
  bool reverse;
  bool reset_after;                   // Whether a GRU applies its reset gate after the recurrent matmul.
  int gate_positions[4];              // Those of an LSTM's input, output and forget gate, and of its candidate.
  MSBridgeActivation activations[3];  // For the gates or an RNN's state, for the candidate, and for an LSTM's output.
} MSBridgeCell;

// Names the tensors between which a graph's nodes compute one operator, and its gradient. An absent one is null.
// - Recurrent: x (time, batch, features), input weights (gates * units, features), recurrent weights (gates * units,
//   units), a bias for each, the first hidden and cell state (batch, units), a mask (time, batch) and a dropout mask
//   (batch, units). The results are the hidden state after each step, the last one, and the last cell state.
// - Cross-entropy: logits (samples, classes) and int32 labels. The result is each sample's loss.
// - Tanh, and max pool: the one operand. A pool's window is that of the MaxPoolFusion node in between.
// - Int8 weight: int8 values, and a scale for each row or each column. The result is the float weight.
// - Feature: the one operand, which a frozen prefix computes for each sample alone, from inputs whose first axis is the
//   batch. Along its `batch_axis`, each sample has one slice of the same length. See MSBridgeSetFeatureCache.
typedef struct MSBridgeComposite {
  MSBridgeCompositeKind kind;
  const char *operands[9], *results[3], *result_gradients[3], *operand_gradients[9];
  bool is_dense;  // Whether a matmul with this int8 weight may round its other operand to 16 bits.
  MSBridgeCell cell;
  int batch_axis;
} MSBridgeComposite;

// A tuned build from this context runs a kernel of its own in place of the composite's nodes, unless the tensors' types
// or shapes do not fit. It does not check that the nodes compute what the record says. The record is copied.
void MSBridgeListComposite(MSContextHandle context, const MSBridgeComposite *composite);

// Gives the inputs and constants of a training model that have these tensors' names their shapes, and the constants
// their values too. None may outgrow its size in the file, and other names are passed over. The model then runs for
// the new sizes, with the same weights, optimizer state and virtual batch. After a failure it needs another such call.
// It keeps the plans of the last few sizes, its packed frozen filters and its feature cache.
MSStatus MSBridgeResizeTraining(MSModelHandle model, MSTensorHandleArray tensors);

// Whether the predictions can be read after a training step, as they can until this says no. Otherwise a tuned plan may
// write the gradient of a large vocabulary's logits over them.
MSStatus MSBridgeKeepPredictions(MSModelHandle model, bool keep);

// The bytes that running a model adds to the process. `arena` is exact, and the others are estimates.
typedef struct MSBridgeMemory {
  size_t arena;      // The activations and gradients.
  size_t workspace;  // The kernels' working memory.
  size_t lasting;    // The inputs, the outputs and packed filters, which MSBridgeReleaseMemory does not free.
} MSBridgeMemory;

// Sets the budget of a training model, and plans a run in its present mode and at its present sizes without allocating
// for it. To stay inside, a tuned plan computes activations again, and the feature cache gets only what is left. If no
// plan fits, `memory` describes the smallest, and a run uses that. A run with callbacks cannot save memory.
MSStatus MSBridgePlanMemory(MSModelHandle model, size_t budget, bool with_callbacks, MSBridgeMemory *memory);

// Frees the arena and the workspace of a training model until its next run, and its plans for other sizes.
MSStatus MSBridgeReleaseMemory(MSModelHandle model);

// Lets a tuned train mode keep each sample's part of the features that were listed as composites, in at most this many
// bytes. Each call empties the cache, and 0 switches it off.
MSStatus MSBridgeSetFeatureCache(MSModelHandle model, size_t bytes);

// From now on a dropout mask depends only on `seed`, the layer and the number of training steps, which counts on from
// `steps`. Without this call every layer starts the same sequence, as upstream's do.
MSStatus MSBridgeSeedDropout(MSModelHandle model, uint64_t seed, uint64_t steps);

// Times each step of a tuned or training model's runs. The text describes the last run, and lasts until the next: for
// each step its nanoseconds, its operators and its first node's name, with 0x1f between them and 0x1e behind.
MSStatus MSBridgeSetProfiling(MSModelHandle model, bool enable);
const char *MSBridgeGetProfile(MSModelHandle model);
