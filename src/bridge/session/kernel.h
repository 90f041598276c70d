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

// Whether the node is a grouped convolution other than a depthwise one. Such a kernel crashes in a train session, since
// its per-group kernels get no workspace. It is built as for inference instead, and so works from a copy of its
// filters.
bool IsGroupedConvolution(const Node &node, const Tensors &inputs);
// The same for a Conv2DFusion node. The dimensions are the output channels, height, width, and one group's inputs.
bool IsGroupedConvolution(const Node &node, const int *filter_dims);

class Kernel {
 public:
  // Infers the shapes of the outputs, unless they depend on data. The library's kernel is not created yet.
  Kernel(KernelContext &kernel_context, const Node &node, Tensors inputs, Tensors outputs);

  // Turns the node's quantized weights into floats, as the constructor also does.
  static void DecodeWeights(const KernelContext &kernel_context, const Node &node, const Tensors &inputs);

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
  struct Deleter {
    void operator()(OpParameter *parameter) const;
    void operator()(mindspore::kernel::LiteKernel *kernel) const;
  };
  using Parameter = std::unique_ptr<OpParameter, Deleter>;

  static Parameter CreateParameter(const KernelContext &kernel_context, const Node &node, const Tensors &inputs);
  Parameter CreateParameter() const { return CreateParameter(kernel_context_, node_, inputs_); }
  bool InferShapes(OpParameter &parameter);
  void UpdateDynamicShapes();
  void CheckLabels() const;

  KernelContext &kernel_context_;
  const Node &node_;
  const Tensors inputs_, outputs_;
  std::unique_ptr<mindspore::kernel::LiteKernel, Deleter> kernel_;
  std::vector<Shape> built_input_shapes_;  // The input shapes that `kernel_` was built for.
  bool dynamic_;
  bool train_ = false;
  const bool takes_labels_;  // Its second input holds class indices.
};

}  // namespace bridge
