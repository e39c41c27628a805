#include "runtime/matmul.h"

#include <absl/container/node_hash_map.h>

#include <array>

#include "runtime/memory.h"
#include "runtime/shared_library.h"

namespace bide {
namespace {

using compiler::DType;
using Handle = void*;

// From cublasLt.h and library_types.h.
constexpr int kFloat32 = 0;
constexpr int kFloat16 = 2;
constexpr int kBFloat16 = 14;
constexpr int kComputeFloat32 = 68;
constexpr int kComputeTf32 = 77;
constexpr int kTransposeA = 3;
constexpr int kTransposeB = 4;
constexpr int kEpilogue = 7;
constexpr int kBiasPointer = 8;
constexpr int32_t kAddBias = 4;
constexpr int kBatchCount = 5;
constexpr int kBatchStride = 6;
constexpr int kMostWorkspace = 1;
constexpr int kAlignmentOfA = 5;

struct Heuristic {
  std::array<uint64_t, 8> algorithm;
  size_t workspaceBytes;
  std::array<int32_t, 6> rest;
};

/// What NVIDIA recommends for its largest cards.
constexpr uint64_t kWorkspaceBytes = 32 << 20;
constexpr uint32_t kMostAlignment = 256;
constexpr size_t kMostPlans = 4096;

/// The copy that PyTorch has loaded.
void* openLibrary() {
  for (const char* name : {"libcublasLt.so.13", "libcublasLt.so.12"}) {
    if (void* library = dlopen(name, RTLD_NOW | RTLD_NOLOAD)) return library;
  }
  return nullptr;
}

struct Library {
  using Setter = LibraryFunction<Handle, int, const void*, size_t>;

  void* self;
  LibraryFunction<Handle*> create{self, "cublasLtCreate"};
  LibraryFunction<Handle*, int, int> createProduct{self, "cublasLtMatmulDescCreate"};
  Setter setProduct{self, "cublasLtMatmulDescSetAttribute"};
  LibraryFunction<Handle> destroyProduct{self, "cublasLtMatmulDescDestroy"};
  LibraryFunction<Handle*, int, uint64_t, uint64_t, int64_t> createLayout{self, "cublasLtMatrixLayoutCreate"};
  Setter setLayout{self, "cublasLtMatrixLayoutSetAttribute"};
  LibraryFunction<Handle> destroyLayout{self, "cublasLtMatrixLayoutDestroy"};
  LibraryFunction<Handle*> createPreference{self, "cublasLtMatmulPreferenceCreate"};
  Setter setPreference{self, "cublasLtMatmulPreferenceSetAttribute"};
  LibraryFunction<Handle> destroyPreference{self, "cublasLtMatmulPreferenceDestroy"};
  LibraryFunction<Handle, Handle, Handle, Handle, Handle, Handle, Handle, int, Heuristic*, int*> choose{
      self, "cublasLtMatmulAlgoGetHeuristic"};
  LibraryFunction<Handle, Handle, const float*, const void*, Handle, const void*, Handle, const float*, const void*,
                  Handle, void*, Handle, const void*, void*, size_t, Handle>
      multiply{self, "cublasLtMatmul"};
};

const Library* library() {
  static void* const kHandle = openLibrary();
  static const Library* const kLibrary = kHandle != nullptr ? new Library{kHandle} : nullptr;
  return kLibrary;
}

/// As cuBLAS sees it: by columns, and so the transpose of a matrix that is stored by rows.
struct Matrix {
  int64_t rows;
  int64_t columns;
  int64_t leading;
  int64_t batchStride;
  int64_t isTransposed;
  int64_t alignment;
};

struct Problem {
  /// The second operand, the first, and the result.
  std::array<Matrix, 3> matrices;
  int64_t batch;
  int64_t dtype;
  int64_t compute;
  int64_t hasBias;
  int64_t device;
};

uint32_t alignmentOf(const void* address) {
  return uint32_t{1} << std::countr_zero(reinterpret_cast<uintptr_t>(address) | kMostAlignment);
}

std::optional<Matrix> describe(const compiler::View& view, std::span<const int64_t> symbols, const void* address) {
  size_t rank = view.sizes.size();
  int64_t rows = view.sizes[rank - 2].evaluate(symbols);
  int64_t columns = view.sizes[rank - 1].evaluate(symbols);
  int64_t down = view.strides[rank - 2].evaluate(symbols);
  int64_t across = view.strides[rank - 1].evaluate(symbols);
  int64_t batchStride = rank == 3 ? view.strides[0].evaluate(symbols) : 0;
  if (std::min(rows, columns) == 0 || std::max({rows, columns, down, across}) > INT32_MAX) return std::nullopt;
  if (across == 1 && down >= columns) return Matrix{columns, rows, down, batchStride, 0, alignmentOf(address)};
  if (down == 1 && across >= rows) return Matrix{rows, columns, across, batchStride, 1, alignmentOf(address)};
  return std::nullopt;
}

class Plan {
 public:
  Plan(const Problem& problem, Handle context, const void* bias) : context_(context) {
    const Library& lt = *library();
    int status = lt.createProduct.attempt(&product_, static_cast<int>(problem.compute), kFloat32);
    auto set = [&](const Library::Setter& setter, Handle object, int attribute, auto value) {
      if (status == 0) status = setter.attempt(object, attribute, &value, sizeof(value));
    };
    set(lt.setProduct, product_, kTransposeA, static_cast<int32_t>(problem.matrices[0].isTransposed));
    set(lt.setProduct, product_, kTransposeB, static_cast<int32_t>(problem.matrices[1].isTransposed));
    if (bias != nullptr) {
      set(lt.setProduct, product_, kEpilogue, kAddBias);
      set(lt.setProduct, product_, kBiasPointer, bias);
    }
    Handle preference = nullptr;
    status |= lt.createPreference.attempt(&preference);
    set(lt.setPreference, preference, kMostWorkspace, kWorkspaceBytes);
    for (int i = 0; i < 3; ++i) {
      const Matrix& matrix = problem.matrices.at(i);
      status |= lt.createLayout.attempt(&layouts_.at(i), static_cast<int>(problem.dtype), matrix.rows, matrix.columns,
                                        matrix.leading);
      set(lt.setPreference, preference, kAlignmentOfA + i, static_cast<uint32_t>(matrix.alignment));
      if (problem.batch == 1) continue;
      set(lt.setLayout, layouts_.at(i), kBatchCount, static_cast<int32_t>(problem.batch));
      set(lt.setLayout, layouts_.at(i), kBatchStride, matrix.batchStride);
    }
    set(lt.setPreference, preference, kAlignmentOfA + 3, static_cast<uint32_t>(problem.matrices[2].alignment));
    auto [a, b, c] = layouts_;
    int found = 0;
    works_ = status == 0 && lt.choose.attempt(context, product_, a, b, c, c, preference, 1, &chosen_, &found) == 0 &&
             found == 1;
    lt.destroyPreference.attempt(preference);
  }

  ~Plan() {
    for (Handle layout : layouts_) library()->destroyLayout.attempt(layout);
    library()->destroyProduct.attempt(product_);
  }

  Plan(const Plan&) = delete;
  Plan& operator=(const Plan&) = delete;

  /// False if cuBLASLt has no algorithm for it.
  bool run(const void* first, const void* second, const void* bias, void* result, const gpu::Queue& queue) {
    constexpr float kOne = 1;
    constexpr float kZero = 0;
    if (!works_) return false;
    c10::DataPtr workspace;
    if (chosen_.workspaceBytes != 0) workspace = allocatorFor(c10::kCUDA)->allocate(chosen_.workspaceBytes);
    if (bias != nullptr) library()->setProduct.attempt(product_, kBiasPointer, &bias, sizeof(bias));
    auto [a, b, c] = layouts_;
    works_ =
        library()->multiply.attempt(context_, product_, &kOne, second, a, first, b, &kZero, result, c, result, c,
                                    &chosen_.algorithm, workspace.get(), chosen_.workspaceBytes, queue.stream()) == 0;
    return works_;
  }

 private:
  Handle context_;
  Handle product_ = nullptr;
  std::array<Handle, 3> layouts_{};
  Heuristic chosen_{};
  bool works_ = false;
};

/// Only one thread runs a program at a time. The problem's device must be the current one.
Plan* planFor(const Problem& problem, const void* bias) {
  using Key = std::array<int64_t, sizeof(Problem) / sizeof(int64_t)>;
  static auto* const kPlans = new absl::node_hash_map<Key, Plan>;
  static auto* const kContexts = new absl::flat_hash_map<int64_t, Handle>;
  auto key = std::bit_cast<Key>(problem);
  if (auto known = kPlans->find(key); known != kPlans->end()) return &known->second;
  Handle& context = (*kContexts)[problem.device];
  if (context == nullptr && library()->create.attempt(&context) != 0) return nullptr;
  if (kPlans->size() == kMostPlans) kPlans->clear();
  return &kPlans->try_emplace(key, problem, context, bias).first->second;
}

}  // namespace

bool isPlainProduct(const EagerOp& op) {
  const auto& [name, overload] = op.handle.operator_name();
  auto isOne = [](const c10::IValue& number) { return number.isScalar() && number.toScalar().toDouble() == 1; };
  bool addsBias = name == "aten::addmm" && overload.empty() && isOne(op.arguments[3]) && isOne(op.arguments[4]);
  bool multiplies = (name == "aten::mm" || name == "aten::bmm") && overload.empty();
  return (addsBias || multiplies) && op.ambient.sumsProductsAsUsual() && library() != nullptr;
}

c10::DataPtr multiply(const compiler::Plan::Call& call, const Ambient& ambient, std::span<void* const> addresses,
                      std::span<const int64_t> symbols, const gpu::Queue& queue) {
  const compiler::View& result = call.results[0];
  if (result.dtype != DType::Float32 && result.dtype != DType::Float16 && result.dtype != DType::BFloat16) return {};
  int64_t itemSize = result.dtype == DType::Float32 ? 4 : 2;
  auto addressOf = [&](const compiler::View& view) {
    return static_cast<char*>(addresses[view.buffer]) + (view.offset.evaluate(symbols) * itemSize);
  };
  const compiler::View& first = call.operands.end()[-2];
  const compiler::View& second = call.operands.end()[-1];
  std::optional<Matrix> a = describe(second, symbols, addressOf(second));
  std::optional<Matrix> b = describe(first, symbols, addressOf(first));
  std::optional<Matrix> c = describe(result, symbols, nullptr);
  int64_t batch = result.sizes.size() == 3 ? result.sizes[0].evaluate(symbols) : 1;
  if (!a || !b || !c || c->isTransposed != 0 || c->leading != c->rows || batch < 1 || batch > UINT16_MAX) return {};
  const void* bias = nullptr;
  if (call.operands.size() == 3) {
    const compiler::View& view = call.operands[0];
    if (view.sizes.size() != 1 || view.sizes[0].evaluate(symbols) != c->rows || view.strides[0].evaluate(symbols) != 1)
      return {};
    bias = addressOf(view);
    c->alignment = alignmentOf(bias);
  }
  int half = result.dtype == DType::Float16 ? kFloat16 : kBFloat16;
  Plan* plan = planFor({.matrices = {*a, *b, *c},
                        .batch = batch,
                        .dtype = itemSize == 4 ? kFloat32 : half,
                        .compute = itemSize == 4 && ambient.allowsTf32Products() ? kComputeTf32 : kComputeFloat32,
                        .hasBias = bias != nullptr ? 1 : 0,
                        .device = queue.device()},
                       bias);
  if (plan == nullptr) return {};
  c10::DataPtr memory = allocatorFor(c10::kCUDA)->allocate(batch * c->rows * c->columns * itemSize);
  return plan->run(addressOf(first), addressOf(second), bias, memory.get(), queue) ? std::move(memory) : c10::DataPtr();
}

}  // namespace bide
