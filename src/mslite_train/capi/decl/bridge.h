// What the bridge adds to upstream's functions. Only the seed and the sizes change a result.

// Why the last failed call on this thread failed.
const char *MSBridgeLastError(void);

// The instruction sets that the bundled libraries need and this CPU lacks, or "". It lives in libmslite_probe.so,
// because merely loading the others would end the process.
const char *MSBridgeMissingInstructions(void);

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

// Gives the inputs and constants of a training model that have these tensors' names their shapes, and the constants
// their values too. None may outgrow its size in the file, and other names are passed over. The model then runs for
// the new sizes, with the same weights, optimizer state and virtual batch. After a failure it needs another such call.
// It keeps the plans of the last few sizes, its packed frozen filters and its feature cache.
MSStatus MSBridgeResizeTraining(MSModelHandle model, MSTensorHandleArray tensors);

// Multiplies the gradients that a virtual batch has summed so far. 0 drops them, even if they are not finite.
MSStatus MSBridgeScaleGradients(MSModelHandle model, float factor);

// Whether the predictions can be read after a training step, as they can until this says no. Otherwise a tuned plan may
// write the gradient of a large vocabulary's logits over them.
MSStatus MSBridgeKeepPredictions(MSModelHandle model, bool keep);

// Lets a tuned train mode keep what its frozen front computed for each row, in at most this many bytes. Each call
// empties the cache, and 0 switches it off.
MSStatus MSBridgeSetFeatureCache(MSModelHandle model, size_t bytes);

// From now on a dropout mask depends only on `seed`, the layer and the number of training steps, which counts on from
// `steps`. Without this call every layer starts the same sequence, as upstream's do.
MSStatus MSBridgeSeedDropout(MSModelHandle model, uint64_t seed, uint64_t steps);

// Times each step of a tuned or training model's runs. The text describes the last run, and lasts until the next: for
// each step its nanoseconds, its operators and its first node's name, with 0x1f between them and 0x1e behind.
MSStatus MSBridgeSetProfiling(MSModelHandle model, bool enable);
const char *MSBridgeGetProfile(MSModelHandle model);
