#include "runtime/cuda/cublaslt.h"

#include <absl/container/flat_hash_map.h>
#include <absl/container/node_hash_map.h>
#include <cublasLt.h>

#include <array>

#include "runtime/base/memory.h"
#include "runtime/cuda/shared_library.h"

namespace bide {
namespace {

using compiler::DType;

/// What NVIDIA recommends for its largest cards.
constexpr uint64_t kWorkspaceBytes = 32 << 20;
constexpr uint32_t kMaxAlignment = 256;
constexpr size_t kMaxMatmuls = 4096;

/// The copy that PyTorch has loaded.
void* openLibrary() {
  for (const char* name : {"libcublasLt.so.13", "libcublasLt.so.12"}) {
    if (void* library = dlopen(name, RTLD_NOW | RTLD_NOLOAD)) return library;
  }
  return nullptr;
}

struct Library {
  void* self;
  BIDE_IMPORT(self, cublasLtCreate);
  BIDE_IMPORT(self, cublasLtMatmulDescCreate);
  BIDE_IMPORT(self, cublasLtMatmulDescSetAttribute);
  BIDE_IMPORT(self, cublasLtMatmulDescDestroy);
  BIDE_IMPORT(self, cublasLtMatrixLayoutCreate);
  BIDE_IMPORT(self, cublasLtMatrixLayoutSetAttribute);
  BIDE_IMPORT(self, cublasLtMatrixLayoutDestroy);
  BIDE_IMPORT(self, cublasLtMatmulPreferenceCreate);
  BIDE_IMPORT(self, cublasLtMatmulPreferenceSetAttribute);
  BIDE_IMPORT(self, cublasLtMatmulPreferenceDestroy);
  BIDE_IMPORT(self, cublasLtMatmulAlgoGetHeuristic);
  BIDE_IMPORT(self, cublasLtMatmul);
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
  cublasOperation_t operation;
  uint32_t alignment;
};

struct Problem {
  /// The second operand, the first, and the result.
  std::array<Matrix, 3> matrices;
  int64_t batch;
  cudaDataType dtype;
  cudaDataType resultDtype;
  cublasComputeType_t compute;
  int32_t hasBias;
  /// The product is added to what the result holds.
  int32_t adds;
  int32_t device;
};

uint32_t alignmentOf(const void* address) {
  return uint32_t{1} << std::countr_zero(reinterpret_cast<uintptr_t>(address) | kMaxAlignment);
}

std::optional<Matrix> describe(const compiler::View& view, std::span<const int64_t> symbols, const void* address) {
  size_t rank = view.sizes.size();
  int64_t rows = view.sizes[rank - 2].evaluate(symbols);
  int64_t columns = view.sizes[rank - 1].evaluate(symbols);
  int64_t down = view.strides[rank - 2].evaluate(symbols);
  int64_t across = view.strides[rank - 1].evaluate(symbols);
  int64_t batchStride = rank == 3 ? view.strides[0].evaluate(symbols) : 0;
  if (std::min(rows, columns) == 0 || std::max({rows, columns, down, across}) > INT32_MAX) return std::nullopt;
  if (across == 1 && down >= columns)
    return Matrix{columns, rows, down, batchStride, CUBLAS_OP_N, alignmentOf(address)};
  if (down == 1 && across >= rows) return Matrix{rows, columns, across, batchStride, CUBLAS_OP_T, alignmentOf(address)};
  return std::nullopt;
}

/// cuBLASLt's description of one problem, and the algorithm that it chose for it.
class LtMatmul {
 public:
  LtMatmul(const Problem& problem, cublasLtHandle_t context, const void* bias)
      : context_(context), beta_(problem.adds != 0 ? 1 : 0) {
    const Library& lt = *library();
    works_ = lt.cublasLtMatmulDescCreate(&description_, problem.compute, CUDA_R_32F) == CUBLAS_STATUS_SUCCESS;
    auto set = [&](auto setter, auto object, auto attribute, auto value) {
      works_ = works_ && setter(object, attribute, &value, sizeof(value)) == CUBLAS_STATUS_SUCCESS;
    };
    auto describe = [&](auto attribute, auto value) {
      set(lt.cublasLtMatmulDescSetAttribute, description_, attribute, value);
    };
    describe(CUBLASLT_MATMUL_DESC_TRANSA, problem.matrices[0].operation);
    describe(CUBLASLT_MATMUL_DESC_TRANSB, problem.matrices[1].operation);
    if (bias != nullptr) {
      describe(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
      describe(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
    }
    for (size_t i = 0; i < layouts_.size(); ++i) {
      const Matrix& matrix = problem.matrices.at(i);
      works_ &= lt.cublasLtMatrixLayoutCreate(&layouts_.at(i), i == 2 ? problem.resultDtype : problem.dtype,
                                              matrix.rows, matrix.columns, matrix.leading) == CUBLAS_STATUS_SUCCESS;
      if (problem.batch == 1) continue;
      set(lt.cublasLtMatrixLayoutSetAttribute, layouts_.at(i), CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
          static_cast<int32_t>(problem.batch));
      set(lt.cublasLtMatrixLayoutSetAttribute, layouts_.at(i), CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
          matrix.batchStride);
    }
    cublasLtMatmulPreference_t preference = nullptr;
    works_ &= lt.cublasLtMatmulPreferenceCreate(&preference) == CUBLAS_STATUS_SUCCESS;
    auto prefer = [&](auto attribute, auto value) {
      set(lt.cublasLtMatmulPreferenceSetAttribute, preference, attribute, value);
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kWorkspaceBytes);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, problem.matrices[0].alignment);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, problem.matrices[1].alignment);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, problem.matrices[2].alignment);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, problem.matrices[2].alignment);
    auto [a, b, c] = layouts_;
    int found = 0;
    works_ = works_ &&
             lt.cublasLtMatmulAlgoGetHeuristic(context, description_, a, b, c, c, preference, 1, &chosen_, &found) ==
                 CUBLAS_STATUS_SUCCESS &&
             found == 1;
    lt.cublasLtMatmulPreferenceDestroy(preference);
  }

  ~LtMatmul() {
    for (cublasLtMatrixLayout_t layout : layouts_) library()->cublasLtMatrixLayoutDestroy(layout);
    library()->cublasLtMatmulDescDestroy(description_);
  }

  LtMatmul(const LtMatmul&) = delete;
  LtMatmul& operator=(const LtMatmul&) = delete;

  /// False if cuBLASLt has no algorithm for it.
  bool run(const void* first, const void* second, const void* bias, void* result, const gpu::Queue& queue) {
    constexpr float kOne = 1;
    if (!works_) return false;
    c10::DataPtr workspace;
    if (chosen_.workspaceSize != 0) workspace = allocatorFor(c10::kCUDA)->allocate(chosen_.workspaceSize);
    if (bias != nullptr)
      library()->cublasLtMatmulDescSetAttribute(description_, CUBLASLT_MATMUL_DESC_BIAS_POINTER, &bias, sizeof(bias));
    auto [a, b, c] = layouts_;
    works_ = library()->cublasLtMatmul(context_, description_, &kOne, second, a, first, b, &beta_, result, c, result, c,
                                       &chosen_.algo, workspace.get(), chosen_.workspaceSize,
                                       static_cast<cudaStream_t>(queue.stream())) == CUBLAS_STATUS_SUCCESS;
    return works_;
  }

 private:
  cublasLtHandle_t context_;
  float beta_;
  cublasLtMatmulDesc_t description_ = nullptr;
  std::array<cublasLtMatrixLayout_t, 3> layouts_{};
  cublasLtMatmulHeuristicResult_t chosen_{};
  bool works_ = false;
};

/// It needs no lock, since only one thread runs a program at a time. The problem's device must be the current one.
LtMatmul* matmulFor(const Problem& problem, const void* bias) {
  static_assert(std::has_unique_object_representations_v<Problem>);
  using Key = std::array<int64_t, sizeof(Problem) / sizeof(int64_t)>;
  static auto* const kMatmuls = new absl::node_hash_map<Key, LtMatmul>;
  static auto* const kContexts = new absl::flat_hash_map<int32_t, cublasLtHandle_t>;
  auto key = std::bit_cast<Key>(problem);
  if (auto known = kMatmuls->find(key); known != kMatmuls->end()) return &known->second;
  cublasLtHandle_t& context = (*kContexts)[problem.device];
  if (context == nullptr && library()->cublasLtCreate(&context) != CUBLAS_STATUS_SUCCESS) return nullptr;
  if (kMatmuls->size() == kMaxMatmuls) kMatmuls->clear();
  return &kMatmuls->try_emplace(key, problem, context, bias).first->second;
}

std::optional<cudaDataType> dataTypeOf(const compiler::View& view) {
  if (view.dtype == DType::Float32) return CUDA_R_32F;
  if (view.dtype == DType::Float16) return CUDA_R_16F;
  return view.dtype == DType::BFloat16 ? std::optional(CUDA_R_16BF) : std::nullopt;
}

int64_t itemSizeOf(const compiler::View& view) { return view.dtype == DType::Float32 ? 4 : 2; }

/// The views of one matmul, and where they lie.
struct Operands {
  const void* addressOf(const compiler::View& view) const {
    return static_cast<char*>(addresses[view.buffer]) + (view.offset.evaluate(symbols) * itemSizeOf(view));
  }

  /// For a result that is as aligned as a new block.
  std::optional<Problem> problem(const GlobalOpState& globalState, const gpu::Queue& queue) const {
    std::optional<cudaDataType> dtype = dataTypeOf(first);
    std::optional<cudaDataType> resultDtype = dataTypeOf(result);
    if (!dtype || !resultDtype) return std::nullopt;
    std::optional<Matrix> a = describe(second, symbols, addressOf(second));
    std::optional<Matrix> b = describe(first, symbols, addressOf(first));
    std::optional<Matrix> c = describe(result, symbols, nullptr);
    int64_t batch = result.sizes.size() == 3 ? result.sizes[0].evaluate(symbols) : 1;
    if (!a || !b || !c || c->operation != CUBLAS_OP_N || c->leading != c->rows || batch < 1 || batch > UINT16_MAX)
      return std::nullopt;
    bool usesTf32 = dtype == CUDA_R_32F && globalState.allowsTf32Matmuls();
    return Problem{.matrices = {*a, *b, *c},
                   .batch = batch,
                   .dtype = *dtype,
                   .resultDtype = *resultDtype,
                   .compute = usesTf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F,
                   .hasBias = 0,
                   .adds = 0,
                   .device = queue.device()};
  }

  const compiler::View& first;
  const compiler::View& second;
  const compiler::View& result;
  std::span<void* const> addresses;
  std::span<const int64_t> symbols;
};

}  // namespace

bool isPlainMatmul(const EagerOp& op) {
  const auto& [name, overload] = op.handle.operator_name();
  auto isOne = [](const c10::IValue& number) { return number.isScalar() && number.toScalar().toDouble() == 1; };
  bool addsBias = name == "aten::addmm" && overload.empty() && isOne(op.arguments[3]) && isOne(op.arguments[4]);
  bool multiplies = (name == "aten::mm" || name == "aten::bmm") && overload.empty();
  return (addsBias || multiplies) && op.globalState.accumulatesMatmulsAsUsual() && library() != nullptr;
}

c10::DataPtr runMatmul(const compiler::Plan::Call& call, const GlobalOpState& globalState,
                       std::span<void* const> addresses, std::span<const int64_t> symbols, const gpu::Queue& queue) {
  Operands operands{call.operands.end()[-2], call.operands.end()[-1], call.results[0], addresses, symbols};
  std::optional<Problem> problem = operands.problem(globalState, queue);
  if (!problem) return {};
  Matrix& c = problem->matrices[2];
  const void* bias = nullptr;
  if (call.operands.size() == 3) {
    const compiler::View& view = call.operands[0];
    if (view.sizes.size() != 1 || view.sizes[0].evaluate(symbols) != c.rows || view.strides[0].evaluate(symbols) != 1)
      return {};
    bias = operands.addressOf(view);
    c.alignment = alignmentOf(bias);
    problem->hasBias = 1;
  }
  LtMatmul* matmul = matmulFor(*problem, bias);
  if (matmul == nullptr) return {};
  c10::DataPtr memory =
      allocatorFor(c10::kCUDA)->allocate(problem->batch * c.rows * c.columns * itemSizeOf(operands.result));
  bool ran =
      matmul->run(operands.addressOf(operands.first), operands.addressOf(operands.second), bias, memory.get(), queue);
  return ran ? std::move(memory) : c10::DataPtr();
}

bool runMatmulInto(void* sum, const compiler::Plan::Call& call, const GlobalOpState& globalState,
                   std::span<void* const> addresses, std::span<const int64_t> symbols, const gpu::Queue& queue) {
  bool adds = call.results.empty();
  Operands operands{call.operands[0], call.operands[1], adds ? call.operands[2] : call.results[0], addresses, symbols};
  std::optional<Problem> problem = operands.problem(globalState, queue);
  if (!problem || library() == nullptr) return false;
  problem->adds = adds ? 1 : 0;
  LtMatmul* matmul = matmulFor(*problem, nullptr);
  return matmul != nullptr &&
         matmul->run(operands.addressOf(operands.first), operands.addressOf(operands.second), nullptr, sum, queue);
}

}  // namespace bide
