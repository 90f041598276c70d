// One of the library's kernels, set up for one node.
#pragma once

#include "session/tensors.h"

namespace bridge {

// What the kernels of one session share.
struct Backend {
  std::shared_ptr<lite::InnerContext> context;
  int threads;
  std::string model_version;
  Buffer workspace;
  bool only_predicts, tuned;
};

// A grouped convolution, other than a depthwise one, crashes in a train session: its parts get no workspace. It is
// built as for inference instead, and so works from a copy of its filters.
bool IsGroupedConvolution(const Node &node, const Tensors &inputs);

class Kernel {
 public:
  // Infers the shapes of the outputs, unless they depend on data.
  Kernel(Backend &backend, const Node &node, Tensors inputs, Tensors outputs);

  // Whether shapes are known only at run time. Such a kernel allocates its own outputs.
  bool dynamic() const { return dynamic_; }

  // Many kernels keep private copies of their constant inputs. After this, the next run builds the kernel anew.
  void Discard() { kernel_.reset(); }
  void Build();
  // Has it read its hyper-parameters again.
  void Prepare();
  void SetMode(bool train);
  void Run();

 private:
  struct Deleter {
    void operator()(OpParameter *parameter) const;
    void operator()(mindspore::kernel::LiteKernel *kernel) const;
  };
  using Parameter = std::unique_ptr<OpParameter, Deleter>;

  Parameter Populate() const;
  bool Infer(OpParameter &parameter);
  void FollowInputShapes();
  void CheckLabels() const;
  [[noreturn]] void Fail(MSStatus status, const std::string &what) const;

  Backend &backend_;
  const Node &node_;
  const Tensors inputs_, outputs_;
  std::unique_ptr<mindspore::kernel::LiteKernel, Deleter> kernel_;
  std::vector<Shape> built_for_;
  bool dynamic_, train_ = false;
  const bool takes_labels_;
};

}  // namespace bridge
