// Every private symbol, layout and offset of the mindspore-lite 2.0.0 wheel that the bridge relies on.
//
// They hold because the wheel is pinned by hash, and are the same on x86-64 and aarch64. To find one again:
// `nm -DC libmindspore_converter.so` lists the symbols, and `readelf -r` the slots of a vtable. The layouts follow
// the source file named beside each, at the commit in the wheel's `.commit_id` (below mindspore/lite/).
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#pragma GCC visibility push(default)

#include "include/api/allocator.h"
#include "include/api/context.h"
#include "include/api/types.h"

// A kernel's attributes: nnacl/op_base.h. Each operator's own fields follow these.
struct OpParameter {
  char name[100];
  int type, threads, quantization;
  bool in_train_session, has_empty_shape;
  void (*destroy)(OpParameter *);
};

// Plain C routines of nnacl.
extern "C" {
int ElementAdd(const float *a, const float *b, float *result, int count);
void ExpFp32(const float *x, float *y, int count);
void SoftmaxLastAxis(const float *x, float *y, int rows, int columns);

// C = A B, with A packed in tiles of rows and B in panels of columns. `layout` 1 writes plain rows.
void MatMulOpt(const float *a, const float *b, float *c, const float *bias, int activation, int depth, int rows,
               int columns, size_t c_stride, int layout);
void RowMajor2Col12Major(const float *from, float *to, int rows, int columns);
// One row times a plain matrix. row_product.cc stands in front of it.
void MatVecMulNoPackFp32(const float *a, const float *b, float *c, const float *bias, int activation, int64_t depth,
                         int64_t columns, int64_t b_stride);
// tanh.cc stands in front of it.
int Tanh(const float *x, int count, float *y);

#if defined(__x86_64__)
void Transpose8X8Fp32Avx(const float *from, float *to, int from_stride, int to_stride);

// One tile of C (+)= A B, with A in plain rows. `clamp` is 2 for ReLU and 3 for ReLU6. Bit 0 of `flags` adds to C in
// place of the bias, and bit 1 applies the clamp. The AVX2 ones take strides in bytes and the depth in eights.
using Avx2Tile = void(float *c, const float *a, const float *b, const float *bias, size_t clamp, size_t rows,
                      size_t vectors, size_t c_stride, size_t depth, size_t a_stride, size_t flags);
Avx2Tile Conv1x1SW6x16AVXKernel, Conv1x1SW1x16AVXKernel;
// A tile of a convolution. With a window of 1 by 1 it is C = A B for any depth, with strides in floats.
using Avx2Window = void(float *c, const float *a, const float *b, const float *bias, size_t window_height,
                        size_t window_width, size_t clamp, size_t rows, size_t vectors, size_t c_stride, size_t depth,
                        size_t across, size_t down, size_t a_stride, size_t b_gap, size_t layout);
Avx2Window SWConv6x16AVXKernel, SWConv1x16AVXKernel;
// The masked ones store only the lanes in `mask` of their last vector. The others ignore that argument.
using Avx512Tile = void(float *c, const float *a, const float *b, const float *bias, size_t clamp, size_t rows,
                        size_t vectors, size_t depth, size_t a_stride, size_t c_stride, size_t flags,
                        const uint16_t *mask);
#define WHEEL_TILE(rows, columns, kind) nnacl_gemm_avx512_##rows##x##columns##kind##kernel_nhwc_fp32
#define WHEEL_TILES_6(c, k)                                                                                \
  WHEEL_TILE(1, c, k), WHEEL_TILE(2, c, k), WHEEL_TILE(3, c, k), WHEEL_TILE(4, c, k), WHEEL_TILE(5, c, k), \
      WHEEL_TILE(6, c, k)
#define WHEEL_TILES_8(c, k) WHEEL_TILES_6(c, k), WHEEL_TILE(7, c, k), WHEEL_TILE(8, c, k)
#define WHEEL_TILES_12(c, k) \
  WHEEL_TILES_8(c, k), WHEEL_TILE(9, c, k), WHEEL_TILE(10, c, k), WHEEL_TILE(11, c, k), WHEEL_TILE(12, c, k)
Avx512Tile WHEEL_TILES_12(16, _), WHEEL_TILES_12(32, _), WHEEL_TILES_8(48, _), WHEEL_TILES_6(64, _);
Avx512Tile WHEEL_TILES_12(16, _mask_), WHEEL_TILES_12(32, _mask_), WHEEL_TILES_8(48, _mask_), WHEEL_TILES_6(64, _mask_);
#else
void Transpose8X8Fp32Arm64(const float *from, float *to, int from_stride, int to_stride);
#endif
}

// glog's two switches for stderr. Every new Context or LiteSession resets them.
namespace fLB {
extern bool FLAGS_logtostderr;
}
namespace fLI {
extern int32_t FLAGS_stderrthreshold;
}

// The thread pools of ended sessions, kept for reuse: the one member of the singleton in
// src/litert/thread_pool_reuse_manager.h.
extern std::map<std::string, std::vector<void *>> idle_thread_pools asm(
    "_ZZN9mindspore4lite22ThreadPoolReuseManager11GetInstanceEvE8instance");

// FlatBuffers 2.0.0, flatbuffers.h. Their constructors are inline upstream, hence the initial values here.
namespace flatbuffers {
struct Verifier {
  const uint8_t *data;
  size_t size;
  uint32_t depth = 0, max_depth = 64, tables = 0, max_tables = 1000000;
  size_t upper_bound = 0;
  bool check_alignment = true;
};
struct FlatBufferBuilder {
  ~FlatBufferBuilder();
  void *allocator = nullptr;
  bool owns_allocator = false;
  size_t initial_size = 1024, buffer_alignment = 8, reserved = 0;
  uint8_t *buffer = nullptr, *cursor = nullptr, *scratch = nullptr;
  uint32_t fields = 0;
  uint16_t max_field = 0;
  bool nested = false, finished = false;
  size_t alignment = 1;
  bool force_defaults = false, share_vtables = true;
  void *string_pool = nullptr;
};
}  // namespace flatbuffers

namespace mindspore {
enum TypeId : int {};

// The editable form of a .ms file: what flatc's object API makes of schema/model.fbs.
namespace schema {
struct Tensor;
struct QuantParamT {
  double scale = 1;
  int32_t zero_point = 0;
  double min = 0, max = 0;
  bool narrow_range = true;
  int32_t bits = 8;
  bool initialized = false;
  float variance_correction = 1, mean_correction = 0;
  int32_t target_type = 32, rounding = 1, multiplier = 1;
};
struct ExternalDataT {
  std::string checksum, location;
  int64_t offset, length;
};
struct MatMulFusionT {
  bool transpose_a, transpose_b;
  int8_t activation;
};
struct PrimitiveTypeUnion {
  void Reset();
  uint8_t type;
  void *attributes;
};
#pragma GCC visibility push(hidden)  // The library has its own copies of these destructors.
struct PrimitiveT {
  ~PrimitiveT() { value.Reset(); }
  PrimitiveTypeUnion value;
};
struct TensorT {
  int32_t node_type, data_type;
  std::vector<int32_t> dims;
  int32_t format, ref_count, offset;
  std::vector<uint8_t> data;
  std::vector<std::unique_ptr<QuantParamT>> quantization;
  std::vector<float> clusters;
  std::string name;
  bool huffman;
  int32_t compression;
  std::vector<std::unique_ptr<ExternalDataT>> external;
};
struct CNodeT {
  std::string name;
  std::unique_ptr<PrimitiveT> primitive;
  std::vector<uint32_t> inputs, outputs;
  int32_t quantization, device;
};
struct SubGraphT {
  std::string name;
  std::vector<uint32_t> inputs, outputs, nodes, tensors;
};
#pragma GCC visibility pop
struct MetaGraphT;
struct MetaGraph {
  bool Verify(flatbuffers::Verifier &) const;
  void UnPackTo(MetaGraphT *, const std::function<void(void **, unsigned long)> *) const;
};
struct __attribute__((visibility("hidden"))) MetaGraphFields {
  std::string name, version;
  int32_t framework = 0;
  std::vector<uint32_t> inputs, outputs;
  uint32_t pool_size = 0;
  std::vector<std::unique_ptr<CNodeT>> nodes;
  std::vector<std::unique_ptr<TensorT>> tensors;
  std::vector<std::unique_ptr<SubGraphT>> subgraphs;
  bool obfuscated = false;
  std::vector<uint8_t> obfuscation;
};
}  // namespace schema

namespace lite {
constexpr int kInferInvalid = -501;  // "The shape depends on data": include/errorcode.h.
constexpr size_t kMaxRank = 8;

enum Category { kConstTensor, kConstScalar, kVariable, kGraphInput, kGraphOutput };

// src/tensor.h
struct Tensor {
  Tensor(TypeId, std::vector<int>, const Format &, Category);
  Tensor(const Tensor &) = delete;
  ~Tensor();
  int64_t ElementsNum() const;
  size_t Size() const;
  void *MutableData();
  void FreeData();

  void *vtable;
  bool shape_changed;
  int type, format;
  void *data;
  size_t rank;
  int dims[kMaxRank];
  char *micro_name;
  std::string name;
  Category category;
  int readers_left, readers;  // A kernel frees an input when it is the last reader.
  // Built and destroyed by the library: quantization parameters, clusters and the allocator.
  void *opaque[8];
  bool owns_data;
  float loss_scale;
  void *device_data;
  int compression;
  size_t compressed_size;
};

// src/litert/inner_context.h: the thread pool and the kernels' allocator.
struct InnerContext {
  int Init();
};

// include/model.h
struct Model {
  static Model *Import(const char *, size_t);
  virtual void Free() = 0;
  virtual void Destroy() = 0;
  virtual ~Model() = 0;
};

using KernelCallBack = std::function<bool(std::vector<Tensor *>, std::vector<Tensor *>, const MSCallBackParam &)>;

// src/litert/lite_session.h
struct LiteSession {
  static LiteSession *CreateSession(const std::shared_ptr<InnerContext> &);
  static void ConvertTensorsQuantParam(const schema::Tensor *, Tensor *);
  ~LiteSession();
  int CompileGraph(Model *);
  int RunGraph(const KernelCallBack &, const KernelCallBack &);
  int Resize(const std::vector<Tensor *> &, const std::vector<std::vector<int>> &);
  std::vector<Tensor *> GetInputs() const;
  std::vector<std::string> GetOutputTensorNames() const;
  Tensor *GetOutputByTensorName(const std::string &) const;
};

// src/common/ops/populate/populate_register.h: from a node's attributes in the file to a malloc'd OpParameter.
struct PopulateRegistry {
  using Populate = OpParameter *(*)(const void *primitive);
  static PopulateRegistry *GetInstance();
  Populate GetParameterCreator(int type, int schema_version);
};

// src/litert/infer_manager.h. It marks an output that has data as the owner of that data.
int KernelInferShape(const std::vector<Tensor *> &, const std::vector<Tensor *> &, OpParameter *,
                     std::shared_ptr<Allocator>);

// src/litert/weight_decoder.h
struct WeightDecoder {
  static int DequantNode(const OpParameter *, const std::vector<Tensor *> &, TypeId, const std::string &version, bool);
};

// src/common/prim_util.h
const char *PrimitiveCurVersionTypeName(int);
constexpr int kAdamWeightDecay = 220;  // The last operator, for which that function has no name.

// tools/common/meta_graph_serializer.h
struct MetaGraphSerializer {
  static uint8_t *GetMetaGraphPackedBuff(flatbuffers::FlatBufferBuilder *, const schema::MetaGraphT &, size_t *);
};
}  // namespace lite

// src/litert/cxx_api/converters.h
struct ContextUtils {
  static std::shared_ptr<lite::InnerContext> Convert(Context *);
};

namespace kernel {
// src/train/train_populate_parameter.h: registers the attributes of the gradient and optimizer operators.
void PopulateTrainParameters();

// src/litert/kernel_exec.h
struct KernelKey {
  int processor = 0, data_type;
  Format format = NHWC;
  int type;
  std::string architecture, provider = "Builtin";
};

// src/litert/lite_kernel.h. A kernel frees its OpParameter.
struct LiteKernel {
  enum Slot {
    kDelete = 1,
    kPrepare = 2,
    kExecute = 3,
    kTrain = 13,
    kEval = 15,
    kSetTrainable = 17,
    kWorkspaceSize = 33
  };
  // LiteKernel::AllocWorkspace stores its result here.
  static constexpr size_t kWorkspaceOffset = 0xe0;
  // The kernel's name, which BatchNormGrad reads, is the first member.
  void *const *vtable;
  std::string name;

  template <class Result, class... Arguments>
  Result Call(Slot slot, Arguments... arguments) {
    return reinterpret_cast<Result (*)(LiteKernel *, Arguments...)>(vtable[slot])(this, arguments...);
  }
  void *&workspace() { return *reinterpret_cast<void **>(reinterpret_cast<char *>(this) + kWorkspaceOffset); }
};
}  // namespace kernel

// src/litert/kernel_registry.h
namespace lite {
struct KernelRegistry {
  static KernelRegistry *GetInstance();
  bool SupportKernel(const kernel::KernelKey &);
  kernel::LiteKernel *GetLiteKernel(const std::vector<Tensor *> &, const std::vector<Tensor *> &, const InnerContext *,
                                    const kernel::KernelKey &, OpParameter *);
};
}  // namespace lite
}  // namespace mindspore

#pragma GCC visibility pop
