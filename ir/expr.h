// Integer expressions for sizes and indices.
//
// An Expr is a polynomial in a canonical form, so that equal structure means equal value. Its variables are
//   s0, s1, ...  symbols: non-negative sizes and offsets that are known only when the graph runs. s0_64 is s0, with
//                the hint that it is about 64;
//   d0, d1, ...  dimensions: positions in an iteration space, 0 <= d < extent.
// Division rounds down. Questions about an Expr are answered "yes" only if that holds for every value.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/Hashing.h"
#include "llvm/ADT/STLFunctionalExtras.h"
#include "llvm/ADT/SmallVector.h"

namespace bide {

struct Atom;
struct Term;

class Expr {
 public:
  Expr(int64_t constant = 0) : constant_(constant) {}
  explicit Expr(Atom atom);
  Expr(int64_t constant, std::vector<Term> terms);
  static Expr symbol(int index, int64_t hint = 0);
  static Expr dim(int index);

  bool isConstant() const { return !terms_; }
  int64_t constantPart() const { return constant_; }
  llvm::ArrayRef<Term> terms() const;
  /// The atom that this expression consists of, if that is all there is to it.
  const Atom* asAtom() const;

  /// Visits every atom, those inside divisions too.
  void walk(llvm::function_ref<void(const Atom&)> visit) const;
  bool uses(int dim) const;
  bool usesDims() const;
  /// The factor of `dim`, if the expression is `factor * dim + rest` with no `dim` in either.
  std::optional<Expr> strideOf(int dim) const;
  /// The quotient, if `divisor` divides this expression term by term.
  std::optional<Expr> exactDiv(const Expr& divisor) const;
  /// The value at `dims`, taking every symbol to be of a typical size. For tuning, never for correctness.
  int64_t estimate(llvm::ArrayRef<int64_t> dims = {}) const;
  std::string str() const;

  Expr& operator+=(const Expr& other);
  Expr& operator*=(const Expr& other);

 private:
  int64_t constant_;
  std::shared_ptr<const std::vector<Term>> terms_;
};

struct Atom {
  enum class Kind : uint8_t { Dim, Div, Mod, Symbol };
  Kind kind;
  int index = 0;
  Expr lhs = 0;
  Expr rhs = 0;
  /// A symbol's usual value, or 0 if that is not known.
  int64_t hint = 0;

  bool isDivision() const { return kind == Kind::Div || kind == Kind::Mod; }
};

struct Term {
  int64_t coefficient;
  llvm::SmallVector<Atom, 1> factors;
};

using Exprs = llvm::SmallVector<Expr, 4>;
using ExprRange = llvm::ArrayRef<Expr>;

/// A total order on structure; says nothing about values.
int compare(const Expr& a, const Expr& b);
inline bool operator==(const Expr& a, const Expr& b) { return compare(a, b) == 0; }
llvm::hash_code hash_value(const Expr& expr);  // NOLINT(readability-identifier-naming): LLVM looks it up by name.

Expr operator+(const Expr& a, const Expr& b);
Expr operator-(const Expr& a, const Expr& b);
Expr operator*(const Expr& a, const Expr& b);
Expr product(ExprRange factors);
Expr dot(ExprRange a, ExprRange b);
/// d0, d1, ... for a space of this rank.
Exprs identityIndex(size_t rank);
Exprs contiguousStrides(ExprRange sizes);

/// The extents of the dimensions, and the simplifications that follow from them.
class Ranges {
 public:
  explicit Ranges(ExprRange extents = {}) : extents_(extents) {}

  ExprRange extents() const { return extents_; }
  /// A further dimension.
  Expr add(const Expr& extent) {
    extents_.push_back(extent);
    return Expr::dim(static_cast<int>(extents_.size() - 1));
  }

  Expr div(const Expr& dividend, const Expr& divisor) const;
  Expr mod(const Expr& dividend, const Expr& divisor) const;
  Expr ceilDiv(const Expr& dividend, const Expr& divisor) const { return div(dividend + divisor - 1, divisor); }
  /// Replaces each d<i> by `dims[i]`, which are expressions over this space.
  Expr substitute(const Expr& expr, ExprRange dims) const;
  Exprs substitute(ExprRange exprs, ExprRange dims) const;
  /// The index of the element at `address` in a dense tensor.
  Exprs delinearize(const Expr& address, ExprRange sizes, ExprRange strides) const;

  bool isNonNegative(const Expr& expr) const;
  bool isLess(const Expr& a, const Expr& b) const { return isNonNegative(b - a - 1); }
  bool isWithin(const Expr& expr, const Expr& size) const { return isNonNegative(expr) && isLess(expr, size); }

 private:
  enum class Side : uint8_t { Lower, Upper };
  std::optional<Expr> bound(const Expr& expr, Side side) const;
  std::optional<Expr> bound(const Atom& atom, Side side) const;
  struct Split;
  std::optional<Split> splitAtCommonFactor(const Expr& dividend, const Expr& divisor) const;
  Expr recombine(Expr expr) const;

  Exprs extents_;
};

}  // namespace bide
