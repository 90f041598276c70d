// Declares every private symbol, struct layout and offset of the mindspore-lite 2.0.0 wheel that we rely on. The
// wheel's libraries export these symbols, but it ships no headers for them. Elsewhere in the bridge, "the library"
// means those libraries, and "upstream" means MindSpore Lite's official release, whose C API the bridge reimplements.
//
// The declarations are valid because the wheel is pinned by hash, and they are the same on x86-64 and aarch64. The
// order and types of data members must not change, but their names are ours. To find one again,
// `nm -DC libmindspore_converter.so` lists the symbols, and `readelf -r` the slots of a vtable. Each layout follows
// the source file named beside it, at the commit in the wheel's `.commit_id` (below mindspore/lite/).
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
#include "include/api/format.h"
#include "include/api/status.h"
#include "include/api/types.h"

// The paths of the two largest libraries, libmindspore_core.so and libmindspore_converter.so, contain this.
constexpr char kLargeLibraryPrefix[] = "/libmindspore_co";

// nnacl/op_base.h: the common start of every kernel's attributes. Each operator's own fields follow these.
struct OpParameter {
  char name[100];
  int type, threads, quantization;
  bool in_train_session, has_empty_shape;
  void (*destroy)(OpParameter *);
};

// Plain C routines of nnacl, the wheel's library of CPU kernels.
extern "C" {
int ElementAdd(const float *a, const float *b, float *result, int count);

// session/workarounds.cc overrides these two symbols. The first multiplies one row by a row-major matrix.
void MatVecMulNoPackFp32(const float *a, const float *b, float *c, const float *bias, int activation, int64_t depth,
                         int64_t columns, int64_t b_stride);
int Tanh(const float *x, int count, float *y);

#if defined(__x86_64__)
void Transpose8X8Fp32Avx(const float *from, float *to, int from_stride, int to_stride);

// The AVX-512 matmul kernels. Each computes one tile of C (+)= A B, of `rows` rows by `vectors` SIMD vectors, with A
// row-major. `clamp` is 2 for ReLU and 3 for ReLU6. Bit 0 of `flags` adds to C in place of the bias, and bit 1 applies
// the clamp.
// The kernels with `_mask_` in their name store only the lanes in `mask` of their last vector. The others ignore it.
using Avx512Tile = void(float *c, const float *a, const float *b, const float *bias, size_t clamp, size_t rows,
                        size_t vectors, size_t depth, size_t a_stride, size_t c_stride, size_t flags,
                        const uint16_t *mask);
// WHEEL_TILES_n(columns, kind) lists the AVX-512 kernels of that width for 1 to n rows. `kind` is `_` or `_mask_`.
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

// glog's two flags that control logging to stderr. Every new Context or LiteSession resets them.
namespace fLB {
extern bool FLAGS_logtostderr;
}
namespace fLI {
extern int32_t FLAGS_stderrthreshold;
}

// The thread pools of ended sessions, which the library keeps for reuse. This is the only member of the singleton in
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

// schema/model.fbs: the types whose names end in T are the editable form of a .ms file, as flatc's object API
// generates it. The others are views of the file's bytes.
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
struct ActivationT {
  int8_t type;  // More members follow, so this struct is only for reading through a pointer.
};
struct MatMulFusionT {
  bool transpose_a, transpose_b;
  int8_t activation;
};
struct PrimitiveTypeUnion {
  void Reset();
  uint8_t type;
  void *attributes;  // Points to the struct for `type`, such as MatMulFusionT.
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
// The members of MetaGraphT. They have a name of their own so that the bridge's constructor and destructor do not
// collide with the library's.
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
// include/errorcode.h: shape inference returns this when the shape depends on data.
constexpr int kInferInvalid = -501;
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
  // The quantization parameters, clusters and allocator, which only the library builds and destroys.
  void *opaque[8];
  bool owns_data;
  float loss_scale;
  void *device_data;
  int compression;
  size_t compressed_size;
};

// src/litert/inner_context.h: holds the thread pool and the kernels' allocator.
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

// src/common/ops/populate/populate_register.h: has, for each operator, the function that converts a node's attributes
// in the file to a malloc'd OpParameter.
struct PopulateRegistry {
  static constexpr int kCurrentSchema = 0;
  using Populate = OpParameter *(*)(const void *primitive);
  static PopulateRegistry *GetInstance();
  Populate GetParameterCreator(int type, int schema_version);
};

// src/litert/infer_manager.h: infers the shapes of a node's outputs. As a side effect, it marks an output that has data
// as the owner of that data.
int KernelInferShape(const std::vector<Tensor *> &, const std::vector<Tensor *> &, OpParameter *,
                     std::shared_ptr<Allocator>);

// src/litert/weight_decoder.h
struct WeightDecoder {
  static int DequantNode(const OpParameter *, const std::vector<Tensor *> &, TypeId, const std::string &version,
                         bool float_mode);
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

// src/litert/lite_kernel.h: the base class of all kernels. A kernel frees its OpParameter.
struct LiteKernel {
  // The indices of its virtual functions in the vtable, for `Call`.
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

  void *const *vtable;
  std::string name;  // The BatchNormGrad kernel reads its own name.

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

// The model converter, which src/converter runs.
// `nm -DC libmindspore_converter.so | grep mindspore::Converter::` lists its functions.
namespace converter {
enum FmkType : int { kMindIr = 3 };  // The source's format.
}  // namespace converter

struct Converter {
  Converter();
  void SetInputFormat(Format);
  void SetSaveType(ModelType);
  // Converts the file at the path `source`, and writes the result to the path `output` plus ".ms".
  Status Convert(converter::FmkType, const std::vector<char> &source, const std::vector<char> &output,
                 const std::vector<char> &caffe_weights);

  std::shared_ptr<void> options;  // Its only data member.
};
}  // namespace mindspore

#pragma GCC visibility pop
