// The C functions of upstream's model_c.h that build and run a model. train.cc has those that control training.
#include <cxxabi.h>
#include <pthread.h>
#include <sys/stat.h>

#include <cstdio>
#include <mutex>

#include "api/handles.h"

using namespace bridge;

namespace {

// fork() waits while a session is built or destroyed, since that changes the library's process-wide tables. A child can
// thus build models of its own. Those that it inherits have lost their threads, and stay unusable.
std::mutex fork_mutex;

void AfterForkInChild() {
  // The library's idle thread pools have no threads in the child. Using one would wait forever, and so would destroying
  // it. So an empty map is constructed over the old one, which is leaked.
  new (&idle_thread_pools) decltype(idle_thread_pools)();
  fork_mutex.unlock();
}

[[maybe_unused]] const int registered =
    pthread_atfork([] { fork_mutex.lock(); }, [] { fork_mutex.unlock(); }, AfterForkInChild);

// A model's bytes, or else the path of its file.
struct Source {
  const void *data;
  size_t size;
  const char *path = nullptr;
};

Buffer Load(Source source) {
  Require(source.data || source.path, kMSStatusLiteNullptr, "the model's bytes or path are null");
  const auto file_error = [&] {
    return Failure(kMSStatusLiteFileError, source.path + (": " + std::string(strerror(errno))));
  };
  if (struct stat status; source.path) {
    if (stat(source.path, &status) != 0) throw file_error();
    // Opening a pipe would wait for a writer.
    Require(S_ISREG(status.st_mode), kMSStatusLiteFileError, "the model's path is not a regular file");
    source.size = status.st_size;
  }
  Require(source.size < INT_MAX, kMSStatusLiteGraphFileError, "a .ms file is smaller than 2 GiB");
  Buffer bytes(source.size);
  if (source.data) {
    memcpy(bytes.data(), source.data, source.size);
    return bytes;
  }
  FILE *file = fopen(source.path, "re");
  if (!file) throw file_error();
  const bool is_whole = fread(bytes.data(), 1, source.size, file) == source.size && fgetc(file) == EOF;
  fclose(file);
  Require(is_whole, kMSStatusLiteFileError, "the model's file changed while it was read, or cannot be read");
  return bytes;
}

// Builds for training if `config` is given, even as a null handle. An inference build takes ownership of the context
// before it loads the model, and a training build of the context and the config afterwards. Upstream does the same, and
// callers rely on it to know whether they must destroy those after a failure.
MSStatus Build(MSModelHandle model, Source source, MSModelType type, MSContextHandle context,
               std::optional<MSTrainCfgHandle> config = std::nullopt) {
  return StatusOf([&] {
    ModelHandle &handle = Deref<ModelHandle>(model);
    Context &settings = Deref<Context>(context);
    Require(type != kMSModelTypeInvalid, kMSStatusLiteParamInvalid, "the model type is invalid");
    std::optional<Graph> graph;
    if (config) graph.emplace(Load(source));
    const std::unique_ptr<TrainConfig> options(config && *config ? &Deref<TrainConfig>(*config) : new TrainConfig);
    if (handle.context.get() != &settings) handle.context.reset(&settings);
    Require(!handle.session, kMSStatusLiteModelRebuild, "the model has been built already");
    if (!config) graph.emplace(Load(source));
    options->inference_only = !config;
    const std::lock_guard lock(fork_mutex);
    // Only a TrainSession can run a tuned plan.
    if (config || (settings.tunes_inference && settings.IsTuningEnabled())) {
      handle.session = std::make_unique<TrainSession>(std::move(*graph), settings, *options);
    } else {
      handle.session = NewInferenceSession(std::move(*graph), settings);
    }
  });
}

// Returns handles for the model's inputs or outputs. The same list of tensors always gets the same handles.
MSTensorHandleArray HandlesFor(MSModelHandle model, Tensors (Session::*list)() const) {
  const Tensors tensors = (SessionOf(model).*list)();
  return Deref<ModelHandle>(model).handle_lists.try_emplace(tensors, tensors).first->second.array();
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
  for (size_t i = 0; name && i < handles.handle_num; ++i) {
    if (TensorOf(handles.handle_list[i]).name == name) return handles.handle_list[i];
  }
  return nullptr;
}

MSStatus NotImplementedUpstream() {
  return StatusOf([] { throw Failure(kMSStatusLiteNotSupport, "MindSpore Lite does not implement this function"); });
}

}  // namespace

MSModelHandle MSModelCreate() { return new (std::nothrow) ModelHandle; }

void MSModelDestroy(MSModelHandle *model) {
  const std::lock_guard lock(fork_mutex);
  Destroy<ModelHandle>(model);
}

MSStatus MSModelBuild(MSModelHandle model, const void *data, size_t size, MSModelType type, MSContextHandle context) {
  return Build(model, {data, size}, type, context);
}

MSStatus MSModelBuildFromFile(MSModelHandle model, const char *path, MSModelType type, MSContextHandle context) {
  return Build(model, {nullptr, 0, path}, type, context);
}

MSStatus MSTrainModelBuild(MSModelHandle model, const void *data, size_t size, MSModelType type,
                           MSContextHandle context, MSTrainCfgHandle config) {
  return Build(model, {data, size}, type, context, config);
}

MSStatus MSTrainModelBuildFromFile(MSModelHandle model, const char *path, MSModelType type, MSContextHandle context,
                                   MSTrainCfgHandle config) {
  return Build(model, {nullptr, 0, path}, type, context, config);
}

MSTensorHandleArray MSModelGetInputs(MSModelHandle model) {
  return ValueOr(kNoTensors, [&] { return HandlesFor(model, &Session::Inputs); });
}

MSTensorHandleArray MSModelGetOutputs(MSModelHandle model) {
  return ValueOr(kNoTensors, [&] { return HandlesFor(model, &Session::Outputs); });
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
    SessionOf(model).Resize(TensorsOf(inputs), new_shapes);
  });
}

MSStatus MSModelPredict(MSModelHandle model, MSTensorHandleArray inputs, MSTensorHandleArray *outputs,
                        MSKernelCallBackC before, MSKernelCallBackC after) {
  return StatusOf([&] {
    MSTensorHandleArray &result = Deref<MSTensorHandleArray>(outputs);
    CopyInputs(TensorsOf(inputs), SessionOf(model).Inputs());
    SessionOf(model).Run({WrapCallback(before), WrapCallback(after)});
    result = HandlesFor(model, &Session::Outputs);
  });
}

MSStatus MSRunStep(MSModelHandle model, MSKernelCallBackC before, MSKernelCallBackC after) {
  return StatusOf([&] { SessionOf(model).Run({WrapCallback(before), WrapCallback(after)}); });
}

MSStatus MSModelRunStep(MSModelHandle, MSKernelCallBackC, MSKernelCallBackC) { return NotImplementedUpstream(); }
MSStatus MSModelExportWeight(MSModelHandle, const char *) { return NotImplementedUpstream(); }
void MSModelSetWorkspace(MSModelHandle, void *, size_t) { NotImplementedUpstream(); }

size_t MSModelCalcWorkspaceSize(MSModelHandle) {
  NotImplementedUpstream();
  return 0;
}
