// model_c.h: building and running a model.
#include <cxxabi.h>

#include "api/files.h"
#include "api/fork.h"
#include "api/handles.h"
#include "session/inference_session.h"
#include "session/train_session.h"

using namespace bridge;

namespace {

constexpr MSTensorHandleArray kNoTensors{0, nullptr};

ModelHandle &CheckBuild(MSModelHandle model, MSModelType type, MSContextHandle context) {
  ModelHandle &handle = Deref<ModelHandle>(model);
  Require(context, kMSStatusLiteNullptr, "the context is null");
  Require(type != kMSModelTypeInvalid, kMSStatusLiteParamInvalid, "the model type is invalid");
  return handle;
}

const Context &Adopt(ModelHandle &model, MSContextHandle context) {
  if (model.context.get() != context) model.context.reset(static_cast<Context *>(context));
  Require(!model.built, kMSStatusLiteModelRebuild, "the model has been built already");
  return *model.context;
}

// The two builds take the context at different moments, as upstream's do: a caller must know whether to destroy it.
template <class Load>
MSStatus BuildForInference(MSModelHandle model, MSModelType type, MSContextHandle context, Load load) {
  return StatusOf([&] {
    ModelHandle &handle = CheckBuild(model, type, context);
    const Context &settings = Adopt(handle, context);
    const NoFork no_fork;
    if (settings.tunes_inference && settings.Tunes()) {
      handle.built = std::make_unique<TrainSession>(Graph(load()), settings, TrainConfig{{}, kMSKO0, true});
    } else {
      handle.built = std::make_unique<InferenceSession>(Graph(load()), settings);
    }
  });
}

template <class Load>
MSStatus BuildForTraining(MSModelHandle model, MSModelType type, MSContextHandle context, MSTrainCfgHandle config,
                          Load load) {
  return StatusOf([&] {
    ModelHandle &handle = CheckBuild(model, type, context);
    Graph graph(load());
    const std::unique_ptr<TrainConfig> owned(config ? static_cast<TrainConfig *>(config) : new TrainConfig);
    const NoFork no_fork;
    handle.built = std::make_unique<TrainSession>(std::move(graph), Adopt(handle, context), *owned);
  });
}

lite::KernelCallBack Hook(MSKernelCallBackC callback) {
  if (!callback) return nullptr;
  return [callback](Tensors inputs, Tensors outputs, const mindspore::MSCallBackParam &node) {
    std::string name = node.node_name, type = node.node_type;
    try {
      callback(HandleList(inputs).array(), HandleList(outputs).array(), {name.data(), type.data()});
    } catch (const abi::__forced_unwind &) {
      // An interpreter that is exiting ends the thread that calls it. Unwinding through the C API would abort.
      for (;;) pause();
    }
    return true;
  };
}

void Feed(const Tensors &given, const Tensors &inputs) {
  Require(given.size() == inputs.size(), kMSStatusLiteError, "the model has another number of inputs");
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!given[i]->data || given[i]->type != inputs[i]->type || ShapeOf(*given[i]) != ShapeOf(*inputs[i])) {
      throw Failure(kMSStatusLiteInputTensorError,
                    "the tensor for input '" + inputs[i]->name + "' has no data, or another type or shape");
    }
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i]->MutableData()) throw std::bad_alloc();
    if (given[i] != inputs[i]) memmove(inputs[i]->data, given[i]->data, inputs[i]->Size());
  }
}

MSTensorHandle Named(MSTensorHandleArray handles, const char *name) {
  for (size_t i = 0; name && i < handles.handle_num; ++i) {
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
  const NoFork no_fork;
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
  return Named(MSModelGetInputs(model), name);
}

MSTensorHandle MSModelGetOutputByTensorName(MSModelHandle model, const char *name) {
  return Named(MSModelGetOutputs(model), name);
}

MSStatus MSModelResize(MSModelHandle model, MSTensorHandleArray inputs, MSShapeInfo *shapes, size_t count) {
  return StatusOf([&] {
    Require(shapes, kMSStatusLiteNullptr, "the shapes are null");
    Require(count == inputs.handle_num, kMSStatusLiteParamInvalid, "each input needs one shape");
    std::vector<Shape> dims;
    for (size_t i = 0; i < count; ++i) dims.push_back(CheckedShape(shapes[i].shape, shapes[i].shape_num));
    Deref<ModelHandle>(model).session().Resize(TensorsOf(inputs), dims);
  });
}

MSStatus MSModelPredict(MSModelHandle model, MSTensorHandleArray inputs, MSTensorHandleArray *outputs,
                        MSKernelCallBackC before, MSKernelCallBackC after) {
  return StatusOf([&] {
    ModelHandle &handle = Deref<ModelHandle>(model);
    MSTensorHandleArray &result = Deref<MSTensorHandleArray>(outputs);
    Feed(TensorsOf(inputs), handle.session().Inputs());
    handle.session().Run({Hook(before), Hook(after)});
    result = handle.HandlesFor(handle.session().Outputs());
  });
}

MSStatus MSRunStep(MSModelHandle model, MSKernelCallBackC before, MSKernelCallBackC after) {
  return StatusOf([&] { Deref<ModelHandle>(model).session().Run({Hook(before), Hook(after)}); });
}

MSStatus MSModelRunStep(MSModelHandle, MSKernelCallBackC, MSKernelCallBackC) { return NotImplementedUpstream(); }

MSStatus MSModelExportWeight(MSModelHandle, const char *) { return NotImplementedUpstream(); }

void MSModelSetWorkspace(MSModelHandle, void *, size_t) { NotImplementedUpstream(); }

size_t MSModelCalcWorkspaceSize(MSModelHandle) {
  NotImplementedUpstream();
  return 0;
}
