// The polynomial arithmetic of Expr. What needs the ranges of dimensions is in ranges.cpp.
#include "ir/expr.h"

#include <algorithm>

#include "llvm/ADT/STLExtras.h"
#include "llvm/Support/MathExtras.h"

namespace bide {
namespace {

constexpr int64_t kTypicalSymbol = 512;

template <typename T>
int order(T a, T b) {
  return static_cast<int>(b < a) - static_cast<int>(a < b);
}

int compare(const Atom& a, const Atom& b) {
  if (a.kind != b.kind) return order(a.kind, b.kind);
  if (!a.isDivision()) return order(std::pair(a.index, a.hint), std::pair(b.index, b.hint));
  int result = bide::compare(a.lhs, b.lhs);
  return result != 0 ? result : bide::compare(a.rhs, b.rhs);
}

int compareFactors(const Term& a, const Term& b) {
  for (auto [x, y] : llvm::zip(a.factors, b.factors)) {
    if (int result = compare(x, y)) return result;
  }
  return order(a.factors.size(), b.factors.size());
}

std::string str(const Atom& atom) {
  if (atom.kind == Atom::Kind::Dim) return "d" + std::to_string(atom.index);
  if (atom.kind == Atom::Kind::Symbol)
    return "s" + std::to_string(atom.index) + (atom.hint != 0 ? "_" + std::to_string(atom.hint) : "");
  auto operand = [](const Expr& e) {
    return e.isConstant() || (e.asAtom() && !e.asAtom()->isDivision()) ? e.str() : "(" + e.str() + ")";
  };
  return operand(atom.lhs) + (atom.kind == Atom::Kind::Div ? " floordiv " : " mod ") + operand(atom.rhs);
}

}  // namespace

Expr::Expr(Atom atom) : Expr(0, {Term{.coefficient = 1, .factors = {std::move(atom)}}}) {}

Expr::Expr(int64_t constant, std::vector<Term> terms) : constant_(constant) {
  llvm::sort(terms, [](const Term& a, const Term& b) { return compareFactors(a, b) < 0; });
  std::vector<Term> merged;
  merged.reserve(terms.size());
  for (Term& term : terms) {
    if (term.factors.empty()) {
      constant_ += term.coefficient;
    } else if (!merged.empty() && compareFactors(merged.back(), term) == 0) {
      merged.back().coefficient += term.coefficient;
    } else {
      merged.push_back(std::move(term));
    }
  }
  std::erase_if(merged, [](const Term& term) { return term.coefficient == 0; });
  if (!merged.empty()) terms_ = std::make_shared<const std::vector<Term>>(std::move(merged));
}

Expr Expr::symbol(int index, int64_t hint) {
  return Expr(Atom{.kind = Atom::Kind::Symbol, .index = index, .hint = hint});
}
Expr Expr::dim(int index) { return Expr(Atom{.kind = Atom::Kind::Dim, .index = index}); }

llvm::ArrayRef<Term> Expr::terms() const { return terms_ ? llvm::ArrayRef<Term>(*terms_) : llvm::ArrayRef<Term>(); }

const Atom* Expr::asAtom() const {
  if (constant_ != 0 || terms().size() != 1) return nullptr;
  const Term& term = terms().front();
  return term.coefficient == 1 && term.factors.size() == 1 ? term.factors.data() : nullptr;
}

void Expr::walk(llvm::function_ref<void(const Atom&)> visit) const {
  for (const Term& term : terms()) {
    for (const Atom& atom : term.factors) {
      visit(atom);
      atom.lhs.walk(visit);
      atom.rhs.walk(visit);
    }
  }
}

bool Expr::uses(int dim) const {
  bool found = false;
  walk([&](const Atom& atom) { found |= atom.kind == Atom::Kind::Dim && atom.index == dim; });
  return found;
}

bool Expr::usesDims() const {
  bool found = false;
  walk([&](const Atom& atom) { found |= atom.kind == Atom::Kind::Dim; });
  return found;
}

std::optional<Expr> Expr::strideOf(int dim) const {
  Expr stride = 0;
  for (const Term& term : terms()) {
    Expr single(0, {term});
    if (!single.uses(dim)) continue;
    std::optional<Expr> factor = single.exactDiv(Expr::dim(dim));
    if (!factor || factor->uses(dim)) return std::nullopt;
    stride += *factor;
  }
  return stride;
}

std::optional<Expr> Expr::exactDiv(const Expr& divisor) const {
  if (divisor == 0) return std::nullopt;
  if (*this == 0 || divisor == 1) return *this;
  if (isConstant() && divisor.isConstant()) {
    return constant_ % divisor.constant_ == 0 ? std::optional<Expr>(constant_ / divisor.constant_) : std::nullopt;
  }
  // Long division by the term of the highest degree, which ends since each round removes a multiple of it.
  Term lead{.coefficient = divisor.constant_, .factors = {}};
  for (const Term& term : divisor.terms()) {
    if (term.factors.size() >= lead.factors.size()) lead = term;
  }
  auto over = [&](Term term) -> std::optional<Expr> {
    if (term.coefficient == 0 || term.coefficient % lead.coefficient != 0) return std::nullopt;
    term.coefficient /= lead.coefficient;
    for (const Atom& factor : lead.factors) {
      auto* found = llvm::find_if(term.factors, [&](const Atom& atom) { return compare(atom, factor) == 0; });
      if (found == term.factors.end()) return std::nullopt;
      term.factors.erase(found);
    }
    return Expr(0, {std::move(term)});
  };
  Expr quotient = 0;
  Expr rest = *this;
  for (size_t round = 0; round <= terms().size() && rest != 0; ++round) {
    std::optional<Expr> part = over({.coefficient = rest.constant_, .factors = {}});
    for (const Term& term : rest.terms()) {
      if (!part) part = over(term);
    }
    if (!part) return std::nullopt;
    quotient += *part;
    rest = rest - *part * divisor;
  }
  return rest == 0 ? std::optional(quotient) : std::nullopt;
}

int64_t Expr::estimate(llvm::ArrayRef<int64_t> dims) const {
  int64_t sum = constant_;
  for (const Term& term : terms()) {
    int64_t value = term.coefficient;
    for (const Atom& atom : term.factors) {
      if (atom.isDivision()) {
        int64_t lhs = atom.lhs.estimate(dims);
        int64_t rhs = std::max<int64_t>(1, atom.rhs.estimate(dims));
        value *= atom.kind == Atom::Kind::Div ? llvm::divideFloorSigned(lhs, rhs) : llvm::mod(lhs, rhs);
      } else if (atom.kind == Atom::Kind::Symbol) {
        value *= atom.hint != 0 ? atom.hint : kTypicalSymbol;
      } else {
        value *= std::cmp_less(atom.index, dims.size()) ? dims[atom.index] : 0;
      }
    }
    sum += value;
  }
  return sum;
}

std::string Expr::str() const {
  std::string text;
  auto append = [&](bool negative, const std::string& magnitude) {
    if (!text.empty()) text += negative ? " - " : " + ";
    text += (text.empty() && negative ? "-" : "") + magnitude;
  };
  for (const Term& term : terms()) {
    bool alone = term.coefficient == 1 && term.factors.size() == 1;
    std::string factors;
    for (const Atom& atom : term.factors) {
      if (!factors.empty()) factors += " * ";
      factors += atom.isDivision() && !alone ? "(" + bide::str(atom) + ")" : bide::str(atom);
    }
    if (std::abs(term.coefficient) != 1) factors += " * " + std::to_string(std::abs(term.coefficient));
    append(term.coefficient < 0, factors);
  }
  if (constant_ != 0 || text.empty()) append(constant_ < 0, std::to_string(std::abs(constant_)));
  return text;
}

Expr& Expr::operator+=(const Expr& other) {
  if (other.isConstant() || isConstant()) {
    constant_ += other.constant_;
    if (isConstant()) terms_ = other.terms_;
    return *this;
  }
  std::vector<Term> sum = terms();
  llvm::append_range(sum, other.terms());
  return *this = Expr(constant_ + other.constant_, std::move(sum));
}

Expr& Expr::operator*=(const Expr& other) {
  if (other == 1) return *this;
  if (*this == 1) return *this = other;
  if (isConstant() && other.isConstant()) return *this = constant_ * other.constant_;
  std::vector<Term> result;
  for (const Term& a : terms()) {
    result.push_back({.coefficient = a.coefficient * other.constant_, .factors = a.factors});
    for (const Term& b : other.terms()) {
      Term term{.coefficient = a.coefficient * b.coefficient, .factors = a.factors};
      llvm::append_range(term.factors, b.factors);
      llvm::sort(term.factors, [](const Atom& x, const Atom& y) { return compare(x, y) < 0; });
      result.push_back(std::move(term));
    }
  }
  for (const Term& b : other.terms())
    result.push_back({.coefficient = b.coefficient * constant_, .factors = b.factors});
  return *this = Expr(constant_ * other.constant_, std::move(result));
}

int compare(const Expr& a, const Expr& b) {
  if (a.constantPart() != b.constantPart()) return order(a.constantPart(), b.constantPart());
  if (a.terms().data() == b.terms().data()) return 0;
  for (auto [x, y] : llvm::zip(a.terms(), b.terms())) {
    if (x.coefficient != y.coefficient) return order(x.coefficient, y.coefficient);
    if (int result = compareFactors(x, y)) return result;
  }
  return order(a.terms().size(), b.terms().size());
}

llvm::hash_code hash_value(const Expr& expr) {
  llvm::hash_code hash = llvm::hash_value(expr.constantPart());
  for (const Term& term : expr.terms()) {
    for (const Atom& atom : term.factors) {
      hash = llvm::hash_combine(hash, term.coefficient, atom.kind, atom.index);
      if (atom.isDivision()) hash = llvm::hash_combine(hash, atom.lhs, atom.rhs);
    }
  }
  return hash;
}

Expr operator+(const Expr& a, const Expr& b) { return Expr(a) += b; }
Expr operator-(const Expr& a, const Expr& b) { return a + b * -1; }
Expr operator*(const Expr& a, const Expr& b) { return Expr(a) *= b; }

Expr product(ExprRange factors) {
  Expr result = 1;
  for (const Expr& factor : factors) result *= factor;
  return result;
}

Expr dot(ExprRange a, ExprRange b) {
  Expr result = 0;
  for (auto [x, y] : llvm::zip(a, b)) result += x * y;
  return result;
}

Exprs identityIndex(size_t rank) {
  Exprs index;
  for (size_t i = 0; i < rank; ++i) index.push_back(Expr::dim(static_cast<int>(i)));
  return index;
}

Exprs contiguousStrides(ExprRange sizes) {
  Exprs strides(sizes.size(), 1);
  for (size_t i = sizes.size(); i > 1; --i) strides[i - 2] = strides[i - 1] * sizes[i - 1];
  return strides;
}

}  // namespace bide
