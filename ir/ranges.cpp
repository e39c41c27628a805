// Division of index expressions, simplified by what the ranges of their dimensions allow.
#include <numeric>

#include "ir/expr.h"
#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/SmallVectorExtras.h"
#include "llvm/Support/MathExtras.h"

namespace bide {

/// dividend = factor * high + low.
struct Ranges::Split {
  Expr factor;
  Expr high;
  Expr low;
};

namespace {

/// Separates the multiples of `divisor` from the rest: {quotient, remainder}.
std::pair<Expr, Expr> takeMultiples(const Expr& dividend, const Expr& divisor) {
  if (std::optional<Expr> quotient = dividend.exactDiv(divisor)) return {*quotient, 0};
  Expr quotient = divisor.isConstant() ? llvm::divideFloorSigned(dividend.constantPart(), divisor.constantPart()) : 0;
  Expr untaken = 0;
  for (const Term& term : dividend.terms()) {
    Expr single(0, {term});
    if (std::optional<Expr> part = single.exactDiv(divisor)) {
      quotient += *part;
    } else {
      untaken += single;
    }
  }
  // A divisor such as s0 + 1 divides only groups of terms.
  if (!divisor.isConstant() && (divisor.constantPart() != 0 || divisor.terms().size() > 1)) {
    untaken.walk([&](const Atom& atom) {
      if (atom.kind != Atom::Kind::Dim) return;
      std::optional<Expr> stride = (dividend - quotient * divisor).strideOf(atom.index);
      if (std::optional<Expr> part = stride ? stride->exactDiv(divisor) : std::nullopt) quotient += *part * Expr(atom);
    });
  }
  return {quotient, dividend - quotient * divisor};
}

Expr division(Atom::Kind kind, const Expr& lhs, const Expr& rhs) {
  return Expr(Atom{.kind = kind, .index = 0, .lhs = lhs, .rhs = rhs});
}

int countDivisions(const Expr& expr) {
  int count = 0;
  expr.walk([&](const Atom& atom) { count += atom.isDivision() ? 1 : 0; });
  return count;
}

/// The term as `scale * (x mod m)`, if it has that form.
std::optional<std::pair<Expr, Atom>> asScaledMod(Term term) {
  auto* found = llvm::find_if(term.factors, [](const Atom& atom) { return atom.kind == Atom::Kind::Mod; });
  if (found == term.factors.end()) return std::nullopt;
  Atom atom = *found;
  term.factors.erase(found);
  return std::pair(Expr(0, {std::move(term)}), std::move(atom));
}

}  // namespace

std::optional<Expr> Ranges::bound(const Atom& atom, Side side) const {
  switch (atom.kind) {
    case Atom::Kind::Symbol: return Expr(atom);
    case Atom::Kind::Mod: return side == Side::Lower ? 0 : atom.rhs - 1;
    case Atom::Kind::Dim:
      if (side == Side::Lower) return 0;
      if (std::cmp_greater_equal(atom.index, extents_.size())) return std::nullopt;
      return extents_[atom.index] - 1;
    case Atom::Kind::Div: break;
  }
  std::optional<Expr> limit = bound(atom.lhs, side);
  if (!limit) return std::nullopt;
  if (limit->isConstant() && atom.rhs.isConstant()) {
    return llvm::divideFloorSigned(limit->constantPart(), atom.rhs.constantPart());
  }
  if (side == Side::Lower) return isNonNegative(*limit) ? std::optional<Expr>(0) : std::nullopt;
  if (std::optional<Expr> count = (*limit + 1).exactDiv(atom.rhs)) return *count - 1;
  return isNonNegative(atom.lhs) ? limit : std::nullopt;
}

std::optional<Expr> Ranges::bound(const Expr& expr, Side side) const {
  Expr sum = expr.constantPart();
  for (const Term& term : expr.terms()) {
    Side wanted = (term.coefficient > 0) == (side == Side::Upper) ? Side::Upper : Side::Lower;
    Expr value = term.coefficient;
    for (const Atom& atom : term.factors) {
      // Bounds multiply only where no factor can be negative.
      if (term.factors.size() > 1 && atom.kind == Atom::Kind::Div && !isNonNegative(atom.lhs)) return std::nullopt;
      std::optional<Expr> limit = bound(atom, wanted);
      if (!limit) return std::nullopt;
      value *= *limit;
    }
    sum += value;
  }
  return sum;
}

bool Ranges::isNonNegative(const Expr& expr) const {
  std::optional<Expr> lower = bound(expr, Side::Lower);
  return lower && lower->constantPart() >= 0 && llvm::all_of(lower->terms(), [&](const Term& term) {
           return term.coefficient > 0 && llvm::all_of(term.factors, [&](const Atom& atom) {
                    return atom.kind != Atom::Kind::Div || isNonNegative(atom.lhs);
                  });
         });
}

/// Finds a factor of the divisor below which the dividend's low part cannot carry.
std::optional<Ranges::Split> Ranges::splitAtCommonFactor(const Expr& dividend, const Expr& divisor) const {
  int64_t common = divisor.constantPart();
  for (const Term& term : divisor.terms()) common = std::gcd(common, term.coefficient);
  std::optional<Split> best;
  for (const Term& term : dividend.terms()) {
    Term scale{.coefficient = std::gcd(common, term.coefficient), .factors = term.factors};
    llvm::erase_if(scale.factors, [](const Atom& atom) { return atom.kind != Atom::Kind::Symbol; });
    Expr factor(0, {scale});
    if (!divisor.exactDiv(factor)) factor = scale.coefficient;
    if (factor == 1 || factor == divisor || (best && best->factor.estimate() >= factor.estimate())) continue;
    auto [high, low] = takeMultiples(dividend, factor);
    if (isWithin(low, factor)) best = Split{.factor = factor, .high = high, .low = low};
  }
  return best;
}

Expr Ranges::div(const Expr& dividend, const Expr& divisor) const {
  auto [quotient, rest] = takeMultiples(dividend, divisor);
  if (rest == 0 || isWithin(rest, divisor)) return quotient;
  if (isWithin(rest - divisor, divisor)) return quotient + 1;
  if (std::optional<Split> split = splitAtCommonFactor(rest, divisor)) {
    return quotient + div(split->high, divisor.exactDiv(split->factor).value_or(1));
  }
  if (const Atom* atom = rest.asAtom()) {
    if (atom->kind == Atom::Kind::Div) return quotient + div(atom->lhs, atom->rhs * divisor);
    std::optional<Expr> digits = atom->kind == Atom::Kind::Mod ? atom->rhs.exactDiv(divisor) : std::nullopt;
    if (digits) return quotient + mod(div(atom->lhs, divisor), *digits);
  }
  return quotient + division(Atom::Kind::Div, rest, divisor);
}

Expr Ranges::mod(const Expr& dividend, const Expr& divisor) const {
  Expr rest = takeMultiples(dividend, divisor).second;
  if (rest == 0 || isWithin(rest, divisor)) return rest;
  if (isWithin(rest - divisor, divisor)) return rest - divisor;
  if (std::optional<Split> split = splitAtCommonFactor(rest, divisor)) {
    return split->factor * mod(split->high, divisor.exactDiv(split->factor).value_or(1)) + split->low;
  }
  for (const Term& term : rest.terms()) {
    auto scaled = asScaledMod(term);
    if (scaled && (scaled->first * scaled->second.rhs).exactDiv(divisor)) {
      return mod(rest + scaled->first * (scaled->second.lhs - Expr(scaled->second)), divisor);
    }
  }
  return division(Atom::Kind::Mod, rest, divisor);
}

/// Joins neighbouring digits: (x floordiv m) * m + x mod m -> x, and likewise under a further mod.
Expr Ranges::recombine(Expr expr) const {
  for (const Term& term : expr.terms()) {
    auto low = asScaledMod(term);
    if (!low) continue;
    const auto& [scale, digit] = *low;
    Expr above = div(digit.lhs, digit.rhs);
    Expr withoutLow = expr - scale * Expr(digit);
    Expr joined = withoutLow - scale * digit.rhs * above + scale * digit.lhs;
    if (countDivisions(joined) + countDivisions(above) < countDivisions(expr)) return recombine(joined);
    for (const Term& other : withoutLow.terms()) {
      auto high = asScaledMod(other);
      if (!high || high->first != scale * digit.rhs || Expr(high->second) != mod(above, high->second.rhs)) continue;
      joined = withoutLow - high->first * Expr(high->second) + scale * mod(digit.lhs, digit.rhs * high->second.rhs);
      if (countDivisions(joined) < countDivisions(expr)) return recombine(joined);
    }
  }
  return expr;
}

Expr Ranges::substitute(const Expr& expr, ExprRange dims) const {
  Expr sum = expr.constantPart();
  for (const Term& term : expr.terms()) {
    Expr value = term.coefficient;
    for (const Atom& atom : term.factors) {
      if (atom.isDivision()) {
        Expr lhs = substitute(atom.lhs, dims);
        value *= atom.kind == Atom::Kind::Div ? div(lhs, atom.rhs) : mod(lhs, atom.rhs);
      } else {
        value *= atom.kind == Atom::Kind::Dim ? dims[atom.index] : Expr(atom);
      }
    }
    sum += value;
  }
  return recombine(sum);
}

Exprs Ranges::substitute(ExprRange exprs, ExprRange dims) const {
  return llvm::map_to_vector<4>(exprs, [&](const Expr& expr) { return substitute(expr, dims); });
}

Exprs Ranges::delinearize(const Expr& address, ExprRange sizes, ExprRange strides) const {
  Expr total = product(sizes);
  Exprs index;
  for (auto [size, stride] : llvm::zip(sizes, strides)) {
    if (size == 1) {
      index.push_back(0);
    } else {
      Expr above = div(address, stride);
      index.push_back(size * stride == total ? above : mod(above, size));
    }
  }
  return index;
}

}  // namespace bide
