#include "session/kernel.h"

#include <climits>
#include <mutex>

namespace bridge {
namespace {

using mindspore::kernel::LiteKernel;

// Kernels are registered under the type of their first input of a common type.
int KernelType(const Node &node, const Tensors &inputs) {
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

}  // namespace

bool IsGroupedConvolution(const Node &node, const Tensors &inputs) {
  if (node.op != "Conv2DFusion" || inputs.size() < 2) return false;
  const int64_t groups = node.attributes[attr::Conv2DFusion::group];
  return groups > 1 && !(inputs[1]->dims[0] == groups && inputs[1]->dims[3] == 1);
}

void Kernel::Deleter::operator()(OpParameter *parameter) const {
  if (parameter->destroy) parameter->destroy(parameter);
  free(parameter);
}

void Kernel::Deleter::operator()(LiteKernel *kernel) const { kernel->Call<void>(LiteKernel::kDelete); }

Kernel::Kernel(Backend &backend, const Node &node, Tensors inputs, Tensors outputs)
    : backend_(backend),
      node_(node),
      inputs_(std::move(inputs)),
      outputs_(std::move(outputs)),
      takes_labels_(node.op == "SparseSoftmaxCrossEntropyWithLogits") {
  if (inputs_.empty() || outputs_.empty()) Fail(kMSStatusLiteGraphFileError, "has no inputs or no outputs");
  const Parameter parameter = Populate();
  if (lite::WeightDecoder::DequantNode(parameter.get(), inputs_, static_cast<mindspore::TypeId>(kFloat32),
                                       backend_.model_version, false) != 0) {
    Fail(kMSStatusLiteGraphFileError, "has quantized weights that cannot be decoded");
  }
  const bool shaped = std::all_of(inputs_.begin(), inputs_.end(), [](auto *input) { return HasShape(*input); });
  dynamic_ = !shaped || !Infer(*parameter);
  if (!dynamic_) return;
  for (lite::Tensor *output : outputs_) {
    output->rank = 1;
    output->dims[0] = -1;
  }
}

void Kernel::Fail(MSStatus status, const std::string &what) const {
  throw Failure(status, node_.Describe() + " " + what);
}

Kernel::Parameter Kernel::Populate() const {
  static std::once_flag registered;
  std::call_once(registered, mindspore::kernel::PopulateTrainParameters);
  const auto populate = lite::PopulateRegistry::GetInstance()->GetParameterCreator(node_.type, 0);
  if (!populate) Fail(kMSStatusLiteNotFindOp, "has an operator that MindSpore Lite 2.0.0 cannot run");
  Parameter parameter(populate(node_.primitive.address()));
  if (!parameter) Fail(kMSStatusLiteInvalidOpAttr, "has invalid attributes");
  parameter->quantization = node_.quantization;
  // On several threads, layer norm is wrong for few rows, and scatters race for a place that is named twice.
  const bool single = node_.Is({"LayerNormFusion", "ScatterElements", "ScatterNdUpdate", "TensorScatterAdd"});
  parameter->threads = single ? 1 : backend_.threads;
  // In a train session, some convolution kernels lose their first copy of the bias.
  const bool infers = backend_.only_predicts && node_.op == "Conv2DFusion";
  parameter->in_train_session = !infers && !IsGroupedConvolution(node_, inputs_);
  return parameter;
}

// Also completes `parameter`, for example with the pads that SAME stands for.
bool Kernel::Infer(OpParameter &parameter) {
  std::vector<void *> borrowed;
  for (lite::Tensor *output : outputs_) {
    borrowed.push_back(output->owns_data ? nullptr : output->data);
    Borrow(*output, nullptr);
  }
  const int status = lite::KernelInferShape(inputs_, outputs_, &parameter, nullptr);
  for (size_t i = 0; i < outputs_.size(); ++i) Borrow(*outputs_[i], borrowed[i]);
  if (status == lite::kInferInvalid) return false;
  if (status != 0) Fail(kMSStatusLiteInferError, "does not fit the shapes of its inputs");
  for (const lite::Tensor *output : outputs_) {
    if (!HasShape(*output)) return false;
    double count = 1;
    for (int dim : ShapeOf(*output)) count *= dim;
    if (count > INT_MAX / sizeof(float)) Fail(kMSStatusLiteOutOfTensorRange, "has an output of 2 GiB or more");
  }
  return true;
}

void Kernel::Build() {
  Parameter parameter = Populate();
  Infer(*parameter);
  mindspore::kernel::KernelKey key;
  key.data_type = KernelType(node_, inputs_);
  key.type = parameter->type;
  auto *registry = lite::KernelRegistry::GetInstance();
  if (!registry->SupportKernel(key))
    Fail(kMSStatusLiteNotFindOp, "has no kernel for data type " + std::to_string(key.data_type));
  kernel_.reset(registry->GetLiteKernel(inputs_, outputs_, backend_.context.get(), key, parameter.release()));
  if (!kernel_) Fail(kMSStatusLiteNotFindOp, "has no kernel");
  kernel_->name = node_.name;
  try {
    Prepare();
  } catch (...) {
    kernel_.reset();
    throw;
  }
  kernel_->Call<void>(LiteKernel::kSetTrainable, true);
  SetMode(train_);
  built_for_ = ShapesOf(inputs_);
}

void Kernel::Prepare() {
  if (kernel_ && kernel_->Call<int>(LiteKernel::kPrepare) != 0) Fail(kMSStatusLiteError, "could not be prepared");
}

void Kernel::SetMode(bool train) {
  train_ = train;
  if (kernel_ && kernel_->Call<int>(train ? LiteKernel::kTrain : LiteKernel::kEval) != 0)
    Fail(kMSStatusLiteError, "could not change its mode");
}

void Kernel::FollowInputShapes() {
  const std::vector<Shape> before = ShapesOf(outputs_);
  Infer(*Populate());
  if (built_for_ != ShapesOf(inputs_) || before != ShapesOf(outputs_)) kernel_.reset();
}

// The kernel lets a label equal to the class count through, and then reads past the row.
void Kernel::CheckLabels() const {
  const int *labels = static_cast<const int *>(inputs_[1]->data);
  const int classes = inputs_[0]->dims[1];
  for (int64_t row = 0, rows = inputs_[1]->ElementsNum(); row < rows; ++row) {
    if (labels[row] < 0 || labels[row] >= classes) {
      Fail(kMSStatusLiteInputParamInvalid,
           "got label " + std::to_string(labels[row]) + " for " + std::to_string(classes) + " classes");
    }
  }
}

void Kernel::Run() {
  if (dynamic_) FollowInputShapes();
  if (!kernel_) Build();
  if (takes_labels_) CheckLabels();
  backend_.workspace.Reserve(kernel_->Call<size_t>(LiteKernel::kWorkspaceSize));
  kernel_->workspace() = backend_.workspace.data();
  if (kernel_->Call<int>(LiteKernel::kExecute) != 0) Fail(kMSStatusLiteOpExecuteFailure, "failed");
}

}  // namespace bridge
