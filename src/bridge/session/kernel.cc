// Creates and runs the library's kernel for one node, with workarounds for the faults that some kernels have.
#include "session/kernel.h"

#include <climits>
#include <mutex>

namespace bridge {
namespace {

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

void DeleteParameter(OpParameter *parameter) {
  if (parameter->destroy) parameter->destroy(parameter);
  free(parameter);
}

// Converts the node's attributes to the struct that the library's kernels take.
auto NewParameter(const KernelContext &context, const Node &node, const Tensors &inputs) {
  static std::once_flag registered;
  std::call_once(registered, mindspore::kernel::PopulateTrainParameters);
  const auto populate =
      lite::PopulateRegistry::GetInstance()->GetParameterCreator(node.type, lite::PopulateRegistry::kCurrentSchema);
  if (!populate) node.Fail(kMSStatusLiteNotFindOp, "has an operator that MindSpore Lite 2.0.0 cannot run");
  std::unique_ptr<OpParameter, void (*)(OpParameter *)> parameter(populate(node.primitive.address()), DeleteParameter);
  if (!parameter) node.Fail(kMSStatusLiteInvalidOpAttr, "has invalid attributes");
  parameter->quantization = node.quantization;
  // On several threads, layer norm is wrong for few rows, and scatters race for an index that occurs twice.
  const bool needs_one_thread = node.Is({"LayerNormFusion", "ScatterElements", "ScatterNdUpdate", "TensorScatterAdd"});
  parameter->threads = needs_one_thread ? 1 : context.threads;
  // In a train session, some convolution kernels lose their first copy of the bias. So a convolution that is never
  // trained is built as for inference.
  const bool is_convolution = node.op == "Conv2DFusion" && inputs.size() >= 2;
  parameter->in_train_session =
      !is_convolution || !(context.inference_only || IsGroupedConvolution(node, ShapeOf(*inputs[1])));
  return parameter;
}

}  // namespace

bool IsGroupedConvolution(const Node &node, const Shape &filters) {
  if (node.op != "Conv2DFusion" || filters.size() != 4) return false;
  const int64_t groups = node.attributes[attr::Conv2DFusion::group];
  const bool is_depthwise = filters[0] == groups && filters[3] == 1;  // The outputs, and one group's inputs.
  return groups > 1 && !is_depthwise;
}

void DecodeWeights(const KernelContext &context, const Node &node, const Tensors &inputs) {
  if (node.quantization == kNotQuantized) return;
  const int status =
      lite::WeightDecoder::DequantNode(NewParameter(context, node, inputs).get(), inputs, mindspore::TypeId{kFloat32},
                                       context.model_version, /*float_mode=*/false);
  if (status != 0) node.Fail(kMSStatusLiteGraphFileError, "has quantized weights that cannot be decoded");
}

Kernel::Kernel(KernelContext &context, const Node &node, Tensors inputs, Tensors outputs)
    : context_(context), node_(node), inputs_(std::move(inputs)), outputs_(std::move(outputs)) {
  if (inputs_.empty()) node.Fail(kMSStatusLiteGraphFileError, "has no inputs");
  const auto parameter = NewParameter(context, node, inputs_);
  DecodeWeights(context, node, inputs_);
  dynamic_ = AnyOf(inputs_, [](auto *input) { return !HasShape(*input); }) || !InferShapes(*parameter);
  if (!dynamic_) return;
  // The shape [-1] marks the outputs as unknown, which makes their readers dynamic too.
  for (lite::Tensor *output : outputs_) SetShape(*output, {-1});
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
  if (status != 0) node_.Fail(kMSStatusLiteInferError, "does not fit the shapes of its inputs");
  for (const lite::Tensor *output : outputs_) {
    if (!HasShape(*output)) return false;
    double count = 1;
    for (int dim : ShapeOf(*output)) count *= dim;
    if (count > INT_MAX / sizeof(float)) node_.Fail(kMSStatusLiteOutOfTensorRange, "has an output of 2 GiB or more");
  }
  return true;
}

void Kernel::Build() {
  auto parameter = NewParameter(context_, node_, inputs_);
  InferShapes(*parameter);
  mindspore::kernel::KernelKey key;
  key.data_type = KernelDataType(node_, inputs_);
  key.type = parameter->type;
  auto *registry = lite::KernelRegistry::GetInstance();
  if (!registry->SupportKernel(key))
    node_.Fail(kMSStatusLiteNotFindOp, "has no kernel for data type " + std::to_string(key.data_type));
  kernel_.reset(registry->GetLiteKernel(inputs_, outputs_, context_.library_context.get(), key, parameter.release()));
  if (!kernel_) node_.Fail(kMSStatusLiteNotFindOp, "has no kernel");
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
  if (kernel_ && kernel_->Call<int>(LiteKernel::kPrepare) != 0) node_.Fail(kMSStatusLiteError, "could not be prepared");
}

void Kernel::SetMode(bool train) {
  train_ = train;
  if (kernel_ && kernel_->Call<int>(train ? LiteKernel::kTrain : LiteKernel::kEval) != 0)
    node_.Fail(kMSStatusLiteError, "could not change its mode");
}

// The library's kernel accepts a label that equals the number of classes, and then reads past that sample's logits.
void Kernel::CheckLabels() const {
  const int *labels = static_cast<const int *>(inputs_[1]->data);
  const int classes = inputs_[0]->dims[1];
  const int *end = labels + inputs_[1]->ElementsNum();
  const int *wrong = std::find_if(labels, end, [&](int label) { return label < 0 || label >= classes; });
  if (wrong == end) return;
  node_.Fail(kMSStatusLiteInputParamInvalid,
             "got label " + std::to_string(*wrong) + " for " + std::to_string(classes) + " classes");
}

void Kernel::Run() {
  if (dynamic_) {
    const std::vector<Shape> old_output_shapes = ShapesOf(outputs_);
    InferShapes(*NewParameter(context_, node_, inputs_));
    if (built_input_shapes_ != ShapesOf(inputs_) || old_output_shapes != ShapesOf(outputs_)) Discard();
  }
  if (!kernel_) Build();
  if (takes_labels_) CheckLabels();
  context_.workspace.Reserve(kernel_->Call<size_t>(LiteKernel::kWorkspaceSize));
  kernel_->workspace() = context_.workspace.data();
  if (kernel_->Call<int>(LiteKernel::kExecute) != 0) node_.Fail(kMSStatusLiteOpExecuteFailure, "failed");
}

}  // namespace bridge
