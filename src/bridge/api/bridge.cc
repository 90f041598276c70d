// The C functions that the bridge adds to upstream's API. mslite_train/capi/decl/bridge.h documents each of them.
#include "api/handles.h"
#include "session/train_session.h"

using namespace bridge;

void MSBridgeSetTuning(MSContextHandle context, bool tune) {
  StatusOf([&] { Deref<Context>(context).tune = tune; });
}

void MSBridgeTuneInference(MSContextHandle context) {
  StatusOf([&] { Deref<Context>(context).tunes_inference = true; });
}

void MSBridgeLendConstant(MSContextHandle context, const char *name, void *data, size_t size) {
  if (!name || !data) return;
  StatusOf([&] { Deref<Context>(context).borrowed[name] = {{static_cast<const char *>(data), size}, nullptr}; });
}

MSStatus MSBridgeShareConstant(MSContextHandle context, const char *name, MSModelHandle model) {
  return StatusOf([&] {
    Require(name, kMSStatusLiteNullptr, "the name is null");
    const TrainSession &session = Deref<ModelHandle>(model).training();
    const Graph &graph = session.graph();
    const auto has_name = [name = std::string_view(name)](const TensorSpec &tensor) { return tensor.name == name; };
    const auto spec = std::find_if(graph.tensors.begin(), graph.tensors.end(), has_name);
    Require(spec != graph.tensors.end() && spec->constant() && !spec->borrowed &&
                session.values()[spec - graph.tensors.begin()].data == spec->data.data(),
            kMSStatusLiteParamInvalid, "the model has no such constant that it uses as it is stored");
    Deref<Context>(context).borrowed[name] = {spec->data,
                                              spec->shared_owner ? spec->shared_owner : graph.bytes.owner()};
  });
}

void MSBridgeListComposite(MSContextHandle context, const MSBridgeComposite *composite) {
  if (!composite) return;
  const auto copy = [](const auto &names) {
    std::vector<std::string> copies;
    for (const char *name : names) copies.push_back(name ? name : "");
    return copies;
  };
  StatusOf([&] {
    Deref<Context>(context).composites.push_back(
        {composite->kind, composite->is_dense, composite->cell, copy(composite->operands), copy(composite->results),
         copy(composite->result_gradients), copy(composite->operand_gradients)});
  });
}

MSStatus MSBridgeResizeTraining(MSModelHandle model, MSTensorHandleArray tensors) {
  return StatusOf([&] { Deref<ModelHandle>(model).training().SetShapes(TensorsOf(tensors)); });
}

MSStatus MSBridgePlanMemory(MSModelHandle model, size_t budget, bool with_callbacks, MSBridgeMemory *memory) {
  return StatusOf(
      [&] { Deref<MSBridgeMemory>(memory) = Deref<ModelHandle>(model).training().PlanWithin(budget, with_callbacks); });
}

MSStatus MSBridgeReleaseMemory(MSModelHandle model) {
  return StatusOf([&] { Deref<ModelHandle>(model).training().ReleaseMemory(); });
}

bool MSBridgeStepWasPartial(MSModelHandle model) {
  return ValueOr(false, [&] { return Deref<ModelHandle>(model).training().step_was_partial(); });
}

MSStatus MSBridgeKeepPredictions(MSModelHandle model, bool keep) {
  return StatusOf([&] { Deref<ModelHandle>(model).training().KeepPredictions(keep); });
}

MSStatus MSBridgeSetFeatureCache(MSModelHandle model, size_t bytes) {
  return StatusOf([&] { Deref<ModelHandle>(model).training().feature_cache().Reset(bytes); });
}

MSStatus MSBridgeSeedDropout(MSModelHandle model, uint64_t seed, uint64_t steps) {
  return StatusOf([&] { Deref<ModelHandle>(model).training().SeedDropout(seed, steps); });
}

MSStatus MSBridgeSetProfiling(MSModelHandle model, bool enable) {
  return StatusOf([&] { Deref<ModelHandle>(model).training().profile().enabled = enable; });
}

const char *MSBridgeGetProfile(MSModelHandle model) {
  return ValueOr<const char *>("", [&] { return Deref<ModelHandle>(model).training().profile().text.c_str(); });
}
