// The C functions of upstream's model_c.h that build and run a model. train.cc has those that control training.
#include <cxxabi.h>

#include "api/files.h"
#include "api/fork.h"
#include "api/handles.h"
#include "session/inference_session.h"
#include "session/train_session.h"

using namespace bridge;

namespace {

ModelHandle &CheckBuildArguments(MSModelHandle model, MSModelType type, MSContextHandle context) {
  ModelHandle &handle = Deref<ModelHandle>(model);
  Require(context, kMSStatusLiteNullptr, "the context is null");
  Require(type != kMSModelTypeInvalid, kMSStatusLiteParamInvalid, "the model type is invalid");
  return handle;
}

// Makes the model the owner of the context, and then throws if the model has been built already.
const Context &AdoptContext(ModelHandle &model, MSContextHandle context) {
  if (model.context.get() != context) model.context.reset(static_cast<Context *>(context));
  Require(!model.built_session, kMSStatusLiteModelRebuild, "the model has been built already");
  return *model.context;
}

// In both kinds of build, `load` returns the model's bytes. An inference build takes ownership of the context before it
// loads the model, and a training build afterwards. Upstream does the same, and callers rely on it to know whether
// they must destroy the context after a failure.
template <class Load>
MSStatus BuildForInference(MSModelHandle model, MSModelType type, MSContextHandle context, Load load) {
  return StatusOf([&] {
    ModelHandle &handle = CheckBuildArguments(model, type, context);
    const Context &settings = AdoptContext(handle, context);
    const ForkLock fork_lock;
    if (settings.tunes_inference && settings.IsTuningEnabled()) {
      // Only a TrainSession can run a tuned plan.
      TrainConfig config;
      config.inference_only = true;
      handle.built_session = std::make_unique<TrainSession>(Graph(load()), settings, config);
    } else {
      handle.built_session = std::make_unique<InferenceSession>(Graph(load()), settings);
    }
  });
}

template <class Load>
MSStatus BuildForTraining(MSModelHandle model, MSModelType type, MSContextHandle context, MSTrainCfgHandle config,
                          Load load) {
  return StatusOf([&] {
    ModelHandle &handle = CheckBuildArguments(model, type, context);
    Graph graph(load());
    // From here on the build owns the caller's config, and destroys it.
    const std::unique_ptr<TrainConfig> owned_config(config ? static_cast<TrainConfig *>(config) : new TrainConfig);
    const ForkLock fork_lock;
    handle.built_session =
        std::make_unique<TrainSession>(std::move(graph), AdoptContext(handle, context), *owned_config);
  });
}

// Wraps a caller's C callback, which is called before or after each node, in the library's callback type.
lite::KernelCallBack WrapCallback(MSKernelCallBackC callback) {
  if (!callback) return nullptr;
  return [callback](Tensors inputs, Tensors outputs, const mindspore::MSCallBackParam &node) {
    std::string name = node.node_name;
    std::string type = node.node_type;
    try {
      callback(HandleList(inputs).array(), HandleList(outputs).array(), {name.data(), type.data()});
    } catch (const abi::__forced_unwind &) {
      // An interpreter that is exiting, such as Python, ends any thread that calls into it. Unwinding through the C API
      // would abort the process, so the thread sleeps until the process ends.
      for (;;) pause();
    }
    return true;
  };
}

// Copies the caller's tensors into the model's inputs. All are checked before any is copied.
void CopyInputs(const Tensors &sources, const Tensors &inputs) {
  Require(sources.size() == inputs.size(), kMSStatusLiteError, "the model has another number of inputs");
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!sources[i]->data || sources[i]->type != inputs[i]->type || ShapeOf(*sources[i]) != ShapeOf(*inputs[i])) {
      throw Failure(kMSStatusLiteInputTensorError,
                    "the tensor for input '" + inputs[i]->name + "' has no data, or another type or shape");
    }
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i]->MutableData()) throw std::bad_alloc();
    if (sources[i] != inputs[i]) memmove(inputs[i]->data, sources[i]->data, inputs[i]->Size());
  }
}

MSTensorHandle FindByName(MSTensorHandleArray handles, const char *name) {
  if (!name) return nullptr;
  for (size_t i = 0; i < handles.handle_num; ++i) {
    if (static_cast<TensorHandle *>(handles.handle_list[i])->tensor->name == name) return handles.handle_list[i];
  }
  return nullptr;
}

MSStatus NotImplementedUpstream() {
  return StatusOf([] {
    throw Failure(kMSStatusLiteNotSupport, "MindSpore Lite declares this function but does not implement it");
  });
}

}  // namespace

MSModelHandle MSModelCreate() { return new (std::nothrow) ModelHandle; }

void MSModelDestroy(MSModelHandle *model) {
  const ForkLock fork_lock;
  Destroy<ModelHandle>(model);
}

MSStatus MSModelBuild(MSModelHandle model, const void *data, size_t size, MSModelType type, MSContextHandle context) {
  return BuildForInference(model, type, context, [&] { return CopyModelBytes(data, size); });
}

MSStatus MSModelBuildFromFile(MSModelHandle model, const char *path, MSModelType type, MSContextHandle context) {
  return BuildForInference(model, type, context, [&] { return ReadModelFile(path); });
}

MSStatus MSTrainModelBuild(MSModelHandle model, const void *data, size_t size, MSModelType type,
                           MSContextHandle context, MSTrainCfgHandle config) {
  return BuildForTraining(model, type, context, config, [&] { return CopyModelBytes(data, size); });
}

MSStatus MSTrainModelBuildFromFile(MSModelHandle model, const char *path, MSModelType type, MSContextHandle context,
                                   MSTrainCfgHandle config) {
  return BuildForTraining(model, type, context, config, [&] { return ReadModelFile(path); });
}

MSTensorHandleArray MSModelGetInputs(MSModelHandle model) {
  return ValueOr(kNoTensors, [&] {
    ModelHandle &handle = Deref<ModelHandle>(model);
    return handle.HandlesFor(handle.session().Inputs());
  });
}

MSTensorHandleArray MSModelGetOutputs(MSModelHandle model) {
  return ValueOr(kNoTensors, [&] {
    ModelHandle &handle = Deref<ModelHandle>(model);
    return handle.HandlesFor(handle.session().Outputs());
  });
}

MSTensorHandle MSModelGetInputByTensorName(MSModelHandle model, const char *name) {
  return FindByName(MSModelGetInputs(model), name);
}

MSTensorHandle MSModelGetOutputByTensorName(MSModelHandle model, const char *name) {
  return FindByName(MSModelGetOutputs(model), name);
}

MSStatus MSModelResize(MSModelHandle model, MSTensorHandleArray inputs, MSShapeInfo *shapes, size_t count) {
  return StatusOf([&] {
    Require(shapes, kMSStatusLiteNullptr, "the shapes are null");
    Require(count == inputs.handle_num, kMSStatusLiteParamInvalid, "each input needs one shape");
    std::vector<Shape> new_shapes;
    for (size_t i = 0; i < count; ++i) new_shapes.push_back(CheckedShape(shapes[i].shape, shapes[i].shape_num));
    Deref<ModelHandle>(model).session().Resize(TensorsOf(inputs), new_shapes);
  });
}

MSStatus MSModelPredict(MSModelHandle model, MSTensorHandleArray inputs, MSTensorHandleArray *outputs,
                        MSKernelCallBackC before, MSKernelCallBackC after) {
  return StatusOf([&] {
    ModelHandle &handle = Deref<ModelHandle>(model);
    MSTensorHandleArray &result = Deref<MSTensorHandleArray>(outputs);
    CopyInputs(TensorsOf(inputs), handle.session().Inputs());
    handle.session().Run({WrapCallback(before), WrapCallback(after)});
    result = handle.HandlesFor(handle.session().Outputs());
  });
}

MSStatus MSRunStep(MSModelHandle model, MSKernelCallBackC before, MSKernelCallBackC after) {
  return StatusOf([&] { Deref<ModelHandle>(model).session().Run({WrapCallback(before), WrapCallback(after)}); });
}

MSStatus MSModelRunStep(MSModelHandle, MSKernelCallBackC, MSKernelCallBackC) { return NotImplementedUpstream(); }

MSStatus MSModelExportWeight(MSModelHandle, const char *) { return NotImplementedUpstream(); }

void MSModelSetWorkspace(MSModelHandle, void *, size_t) { NotImplementedUpstream(); }

size_t MSModelCalcWorkspaceSize(MSModelHandle) {
  NotImplementedUpstream();
  return 0;
}
