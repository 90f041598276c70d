// Runs one node of a graph with the library's kernel for it. This does what the library's scheduler would do for the
// node: it converts the attributes, infers the output shapes, and creates the kernel from the library's registry.
// Training cannot use the scheduler itself, whose passes assume inference. Nor can the tuned plan, which mixes the
// library's kernels with steps of its own.
#pragma once

#include "session/tensors.h"

namespace bridge {

// What the kernels of one session share.
struct KernelContext {
  std::shared_ptr<lite::InnerContext> library_context;
  int threads;
  std::string model_version;
  Buffer workspace;     // Scratch memory for whichever kernel is running.
  bool inference_only;  // See TrainConfig.
  bool tuned;           // The session has a tuned plan, which replaces most of these kernels.
};

// Whether the node is a grouped convolution other than a depthwise one, given the shape of its second input. Such a
// kernel crashes in a train session, since its per-group kernels get no workspace. It is built as for inference
// instead, and so works from a copy of its filters.
bool IsGroupedConvolution(const Node &node, const Shape &filters);

// Turns the node's quantized weights into floats.
void DecodeWeights(const KernelContext &context, const Node &node, const Tensors &inputs);

class Kernel {
 public:
  // Decodes the weights, and infers the shapes of the outputs unless they depend on data.
  Kernel(KernelContext &context, const Node &node, Tensors inputs, Tensors outputs);

  // Whether shapes are known only at run time. Such a kernel allocates its own outputs.
  bool dynamic() const { return dynamic_; }

  // Many kernels keep private copies of their constant inputs. After this, the next run builds the kernel anew.
  void Discard() { kernel_.reset(); }
  // Creates and prepares the library's kernel, in place of any earlier one. `Run` does so if there is none.
  void Build();
  // Makes the kernel read its hyperparameters again.
  void Prepare();
  void SetMode(bool train);
  void Run();

 private:
  using LiteKernel = mindspore::kernel::LiteKernel;
  static void Delete(LiteKernel *kernel) { kernel->Call<void>(LiteKernel::kDelete); }

  bool InferShapes(OpParameter &parameter);
  void CheckLabels() const;

  KernelContext &context_;
  const Node &node_;
  const Tensors inputs_, outputs_;
  std::unique_ptr<LiteKernel, decltype(&Delete)> kernel_{nullptr, Delete};
  std::vector<Shape> built_input_shapes_;  // The input shapes that `kernel_` was built for.
  bool dynamic_;
  bool train_ = false;
  const bool takes_labels_ = node_.op == "SparseSoftmaxCrossEntropyWithLogits";  // They are its second input.
};

}  // namespace bridge
