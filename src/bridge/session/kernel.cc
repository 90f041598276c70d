// Creates and runs the library's kernel for one node, with workarounds for the faults that some kernels have.
#include "session/kernel.h"

#include <climits>
#include <mutex>

namespace bridge {
namespace {

using mindspore::kernel::LiteKernel;

// Returns the data type under which the registry has the node's kernel. That is the type of the first input that has
// one of the common types below. Quantized weights are decoded, so their nodes take float32 kernels.
int KernelDataType(const Node &node, const Tensors &inputs) {
  if (node.quantization == kWeightQuantized && inputs[0]->type != kMSDataTypeNumberTypeBool) return kFloat32;
  for (const lite::Tensor *input : inputs) {
    for (int type : {kMSDataTypeNumberTypeFloat32, kMSDataTypeNumberTypeFloat16, kMSDataTypeNumberTypeInt8,
                     kMSDataTypeNumberTypeInt32, kMSDataTypeNumberTypeBool, kMSDataTypeNumberTypeUInt8}) {
      if (input->type == type) return type;
    }
  }
  return inputs[0]->type;
}

std::vector<Shape> ShapesOf(const Tensors &tensors) {
  std::vector<Shape> shapes;
  for (const lite::Tensor *tensor : tensors) shapes.push_back(ShapeOf(*tensor));
  return shapes;
}

[[noreturn]] void FailAt(const Node &node, MSStatus status, const std::string &what) {
  throw Failure(status, node.Describe() + " " + what);
}

}  // namespace

bool IsGroupedConvolution(const Node &node, const Tensors &inputs) {
  return node.op == "Conv2DFusion" && inputs.size() >= 2 && IsGroupedConvolution(node, inputs[1]->dims);
}

bool IsGroupedConvolution(const Node &node, const int *filter_dims) {
  const int64_t groups = node.attributes[attr::Conv2DFusion::group];
  const bool is_depthwise = filter_dims[0] == groups && filter_dims[3] == 1;
  return groups > 1 && !is_depthwise;
}

void Kernel::Deleter::operator()(OpParameter *parameter) const {
  if (parameter->destroy) parameter->destroy(parameter);
  free(parameter);
}

void Kernel::Deleter::operator()(LiteKernel *kernel) const { kernel->Call<void>(LiteKernel::kDelete); }

Kernel::Kernel(KernelContext &kernel_context, const Node &node, Tensors inputs, Tensors outputs)
    : kernel_context_(kernel_context),
      node_(node),
      inputs_(std::move(inputs)),
      outputs_(std::move(outputs)),
      takes_labels_(node.op == "SparseSoftmaxCrossEntropyWithLogits") {
  if (inputs_.empty() || outputs_.empty()) FailAt(node_, kMSStatusLiteGraphFileError, "has no inputs or no outputs");
  const Parameter parameter = CreateParameter();
  DecodeWeights(kernel_context, node, inputs_);
  const bool has_input_shapes =
      std::all_of(inputs_.begin(), inputs_.end(), [](auto *input) { return HasShape(*input); });
  dynamic_ = !has_input_shapes || !InferShapes(*parameter);
  if (!dynamic_) return;
  // The shape [-1] marks the outputs as unknown, which makes their readers dynamic too.
  for (lite::Tensor *output : outputs_) {
    output->rank = 1;
    output->dims[0] = -1;
  }
}

void Kernel::DecodeWeights(const KernelContext &kernel_context, const Node &node, const Tensors &inputs) {
  if (node.quantization == kNotQuantized) return;
  const int status = lite::WeightDecoder::DequantNode(CreateParameter(kernel_context, node, inputs).get(), inputs,
                                                      static_cast<mindspore::TypeId>(kFloat32),
                                                      kernel_context.model_version, /*float_mode=*/false);
  if (status != 0) FailAt(node, kMSStatusLiteGraphFileError, "has quantized weights that cannot be decoded");
}

// Converts the node's attributes to the struct that the library's kernels take.
Kernel::Parameter Kernel::CreateParameter(const KernelContext &kernel_context, const Node &node,
                                          const Tensors &inputs) {
  static std::once_flag registered;
  std::call_once(registered, mindspore::kernel::PopulateTrainParameters);
  const auto populate =
      lite::PopulateRegistry::GetInstance()->GetParameterCreator(node.type, lite::PopulateRegistry::kCurrentSchema);
  if (!populate) FailAt(node, kMSStatusLiteNotFindOp, "has an operator that MindSpore Lite 2.0.0 cannot run");
  Parameter parameter(populate(node.primitive.address()));
  if (!parameter) FailAt(node, kMSStatusLiteInvalidOpAttr, "has invalid attributes");
  parameter->quantization = node.quantization;
  // On several threads, layer norm is wrong for few rows, and scatters race for an index that occurs twice.
  const bool needs_one_thread = node.Is({"LayerNormFusion", "ScatterElements", "ScatterNdUpdate", "TensorScatterAdd"});
  parameter->threads = needs_one_thread ? 1 : kernel_context.threads;
  // In a train session, some convolution kernels lose their first copy of the bias. So a convolution that is never
  // trained is built as for inference.
  const bool is_inference_convolution = kernel_context.inference_only && node.op == "Conv2DFusion";
  parameter->in_train_session = !is_inference_convolution && !IsGroupedConvolution(node, inputs);
  return parameter;
}

// Sets the shapes of the outputs, and returns false if they depend on data. It also completes `parameter`, for example
// with the explicit padding for the mode SAME.
bool Kernel::InferShapes(OpParameter &parameter) {
  // The library would take ownership of the outputs' data, so that is detached during the call.
  std::vector<void *> borrowed;
  for (lite::Tensor *output : outputs_) {
    borrowed.push_back(output->owns_data ? nullptr : output->data);
    Borrow(*output, nullptr);
  }
  const int status = lite::KernelInferShape(inputs_, outputs_, &parameter, nullptr);
  for (size_t i = 0; i < outputs_.size(); ++i) Borrow(*outputs_[i], borrowed[i]);
  if (status == lite::kInferInvalid) return false;
  if (status != 0) FailAt(node_, kMSStatusLiteInferError, "does not fit the shapes of its inputs");
  for (const lite::Tensor *output : outputs_) {
    if (!HasShape(*output)) return false;
    double count = 1;
    for (int dim : ShapeOf(*output)) count *= dim;
    if (count > INT_MAX / sizeof(float)) FailAt(node_, kMSStatusLiteOutOfTensorRange, "has an output of 2 GiB or more");
  }
  return true;
}

void Kernel::Build() {
  Parameter parameter = CreateParameter();
  InferShapes(*parameter);
  mindspore::kernel::KernelKey key;
  key.data_type = KernelDataType(node_, inputs_);
  key.type = parameter->type;
  auto *registry = lite::KernelRegistry::GetInstance();
  if (!registry->SupportKernel(key))
    FailAt(node_, kMSStatusLiteNotFindOp, "has no kernel for data type " + std::to_string(key.data_type));
  kernel_.reset(
      registry->GetLiteKernel(inputs_, outputs_, kernel_context_.library_context.get(), key, parameter.release()));
  if (!kernel_) FailAt(node_, kMSStatusLiteNotFindOp, "has no kernel");
  kernel_->name = node_.name;
  try {
    Prepare();
  } catch (...) {
    kernel_.reset();
    throw;
  }
  kernel_->Call<void>(LiteKernel::kSetTrainable, true);
  SetMode(train_);
  built_input_shapes_ = ShapesOf(inputs_);
}

void Kernel::Prepare() {
  if (!kernel_) return;
  if (kernel_->Call<int>(LiteKernel::kPrepare) != 0) FailAt(node_, kMSStatusLiteError, "could not be prepared");
}

void Kernel::SetMode(bool train) {
  train_ = train;
  if (!kernel_) return;
  if (kernel_->Call<int>(train ? LiteKernel::kTrain : LiteKernel::kEval) != 0)
    FailAt(node_, kMSStatusLiteError, "could not change its mode");
}

// Infers a dynamic node's output shapes from its current inputs, and discards a kernel that was built for other shapes.
void Kernel::UpdateDynamicShapes() {
  const std::vector<Shape> old_output_shapes = ShapesOf(outputs_);
  InferShapes(*CreateParameter());
  if (built_input_shapes_ != ShapesOf(inputs_) || old_output_shapes != ShapesOf(outputs_)) kernel_.reset();
}

// The library's kernel accepts a label that equals the number of classes, and then reads past that sample's logits.
void Kernel::CheckLabels() const {
  const int *labels = static_cast<const int *>(inputs_[1]->data);
  const int classes = inputs_[0]->dims[1];
  const int64_t batch_size = inputs_[1]->ElementsNum();
  for (int64_t sample = 0; sample < batch_size; ++sample) {
    const int label = labels[sample];
    if (label < 0 || label >= classes) {
      FailAt(node_, kMSStatusLiteInputParamInvalid,
             "got label " + std::to_string(label) + " for " + std::to_string(classes) + " classes");
    }
  }
}

void Kernel::Run() {
  if (dynamic_) UpdateDynamicShapes();
  if (!kernel_) Build();
  if (takes_labels_) CheckLabels();
  kernel_context_.workspace.Reserve(kernel_->Call<size_t>(LiteKernel::kWorkspaceSize));
  kernel_->workspace() = kernel_context_.workspace.data();
  if (kernel_->Call<int>(LiteKernel::kExecute) != 0) FailAt(node_, kMSStatusLiteOpExecuteFailure, "failed");
}

}  // namespace bridge
