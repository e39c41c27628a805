// What a decomposition rule sees of an ATen op, and the table of rules.
#pragma once

#include <functional>

#include "llvm/ADT/StringMap.h"
#include "passes/decompose/tensor.h"

namespace bide::decompose {

/// What rules may depend on, besides the op.
struct Options {
  /// Follow the arithmetic of eager's CUDA kernels where it differs from the CPU's.
  bool cuda = false;
  /// The threads that the GPU holds at once, which shapes eager's random streams.
  int64_t residentThreads = 0;
  /// Lay operands out for a GPU's libraries. The simulator does so too.
  bool gpu = false;
  /// The graph's convolutions take channels last, whatever eager's layout is.
  bool channelsLast = false;
};

/// A value for each output, which is then cast, and reshaped or broadcast, to fit. None keeps the eager kernel.
using Results = llvm::SmallVector<Tensor, 3>;

/// An operand of a library call.
struct Stored {
  mlir::Value flat;
  ViewType layout;
};
Stored store(const Tensor& x, ExprRange denseStrides);
/// Reads memory, however cheap it would be to compute its values again.
Tensor load(const Stored& stored, mlir::ImplicitLocOpBuilder& builder);

/// One ATen op. Arguments go by their schema names; eager has already accepted them.
class Call {
 public:
  Call(mlir::ImplicitLocOpBuilder& builder, AtenOp op, llvm::ArrayRef<ViewType> outputs, const Options& options)
      : builder_(builder), op_(op), args_(op.getArgs()), outputs_(outputs), options_(options) {}
  /// The same op with other arguments and one output: an element of a foreach op.
  Call part(mlir::DictionaryAttr args, size_t output) const;

  mlir::ImplicitLocOpBuilder& builder() const { return builder_; }
  const Options& options() const { return options_; }
  AtenOp op() const { return op_; }
  mlir::DictionaryAttr args() const { return args_; }

  /// The new results, then the arguments that the op updates. Complex ones are seen as real.
  llvm::ArrayRef<ViewType> outputs() const { return outputs_; }
  mlir::Type dtype() const { return outputs_[0].getDtype(); }
  ExprRange sizes() const { return outputs_[0].getSizes(); }

  /// Whether the argument exists and is not None.
  bool has(llvm::StringRef name) const;
  bool isComplex(llvm::StringRef name) const;
  /// A tensor or a number; null for None. A complex one has a last dimension for its two parts.
  Tensor operator[](llvm::StringRef name) const { return toTensor(args_.get(name)); }
  llvm::SmallVector<Tensor> list(llvm::StringRef name) const;
  /// The argument in another dtype, or `otherwise` for None.
  Tensor get(llvm::StringRef name, mlir::Type dtype, double otherwise = 0) const;
  /// Whether the argument is a number on the host, and not a tensor on the device.
  bool isNumber(llvm::StringRef name) const;
  ViewType layout(llvm::StringRef name) const;
  /// A number that is fixed at compile time.
  std::optional<double> constant(llvm::StringRef name) const;
  int64_t integer(llvm::StringRef name) const;
  bool flag(llvm::StringRef name) const { return has(name) && integer(name) != 0; }
  /// A list of integers; a lone one counts as a list, and None as an empty one.
  Dims integers(llvm::StringRef name) const;
  llvm::StringRef text(llvm::StringRef name) const;

  /// The dtype that PyTorch promotes these arguments to, or that of its parts.
  mlir::Type promote(llvm::ArrayRef<llvm::StringRef> names) const;
  mlir::Type defaultFloat() const;
  /// An int64 index that is checked against `size`, so that a bad one is reported as this op's.
  Tensor checked(const Tensor& index, const Expr& size, bool wrapNegative = false) const;
  /// The op's own kernel, on other operands and with dense results that are laid out as given.
  Results callLibrary(llvm::ArrayRef<Stored> operands, llvm::ArrayRef<ViewType> results) const;

 private:
  Tensor toTensor(mlir::Attribute attr) const;

  mlir::ImplicitLocOpBuilder& builder_;
  mutable AtenOp op_;
  mlir::DictionaryAttr args_;
  llvm::ArrayRef<ViewType> outputs_;
  const Options& options_;
};

using Rule = std::function<Results(const Call&)>;
/// By op name, without overload or trailing underscore: one rule serves the functional, in-place and out= forms.
using Rules = llvm::StringMap<Rule>;

const Rules& allRules();
/// For ops with any complex argument or result.
const Rules& complexRules();
llvm::StringRef ruleName(llvm::StringRef callee);

void addActivationRules(Rules& rules);
void addArithmeticRules(Rules& rules);
void addAttentionRules(Rules& rules);
void addConvolutionRules(Rules& rules);
void addForeachRules(Rules& rules);
void addIndexingRules(Rules& rules);
void addLossRules(Rules& rules);
void addMathRules(Rules& rules);
/// Whether the op is a plain product, perhaps with a bias, of a dtype that the user lets tensor cores take.
bool multipliesOnTensorCores(AtenOp op);

void addMatmulRules(Rules& rules);
void addNormRules(Rules& rules);
void addOrderRules(Rules& rules);
void addPoolingRules(Rules& rules);
void addRandomRules(Rules& rules);
void addReductionRules(Rules& rules);
void addResampleRules(Rules& rules);
void addShapeRules(Rules& rules);
void addWindowRules(Rules& rules);

/// The dtype that eager computes in.
mlir::Type widened(mlir::Type dtype);

using Operands = llvm::ArrayRef<Tensor>;
enum class Promotion : uint8_t { Plain, ToFloat };

/// A rule for an elementwise op. `body` gets the named arguments, promoted and widened, and may decline with null.
Rule pointwise(llvm::SmallVector<llvm::StringRef> names, Promotion promotion,
               std::function<Tensor(const Call&, Operands)> body);

/// Whether a CPU would gather many elements from along the argument's rows, which eager's scalar loops do faster.
bool gathersSlowly(const Call& call, llvm::StringRef name);

/// Where each value belongs in a sorted sequence of constant length.
Tensor bisect(const Tensor& sequence, const Tensor& value, bool right);
/// Null for float64.
Tensor hypot(const Call& call, const Tensor& a, const Tensor& b);

/// The mean and the biased variance over `dims`, for a widened tensor whose layout was `layout`.
std::pair<Tensor, Tensor> moments(const Tensor& x, llvm::ArrayRef<int64_t> dims, ViewType layout);

}  // namespace bide::decompose
