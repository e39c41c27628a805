// Complex arithmetic. A complex tensor is a real one whose last dimension holds the two parts, just as it lies in
// memory, so it fuses across `view_as_complex` and `view_as_real`.
#include "passes/decompose/rule.h"

using namespace mlir;

namespace bide::decompose {
namespace {

/// With the last dimension, of size 1, that makes a real tensor broadcast against complex ones.
Tensor beside(const Tensor& real) {
  Exprs sizes = real.sizes();
  sizes.push_back(1);
  return real.reindex(sizes, identityIndex(real.rank()));
}

Tensor partOf(const Tensor& z, int64_t part) {
  Exprs sizes = z.sizes();
  Exprs index = identityIndex(z.rank());
  sizes.pop_back();
  index.back() = part;
  return z.reindex(sizes, index);
}

Tensor isRealPart(const Tensor& like) { return equal(Tensor::index(like.builder(), Expr(2), Expr::dim(0)), 0); }
Tensor join(const Tensor& real, const Tensor& imaginary) {
  return where(isRealPart(real), beside(real), beside(imaginary));
}
Tensor conjugate(const Tensor& z) { return where(isRealPart(z), z, -z); }

/// Each part needs only its own two products.
Tensor multiply(const Tensor& a, const Tensor& b) {
  Exprs index = identityIndex(a.rank());
  index.back() = 1 - index.back();
  return a * beside(partOf(b, 0)) - conjugate(a.reindex(a.sizes(), index) * beside(partOf(b, 1)));
}

/// Smith's method, which scales by the divisor's larger part so as not to overflow.
Tensor divide(const Tensor& dividend, const Tensor& divisor) {
  auto [a, b, c, d] = std::array{partOf(dividend, 0), partOf(dividend, 1), partOf(divisor, 0), partOf(divisor, 1)};
  Tensor isMostlyReal = abs(c) >= abs(d);
  Tensor large = where(isMostlyReal, c, d);
  Tensor small = where(isMostlyReal, d, c);
  Tensor ratio = small / large;
  Tensor scaled =
      join(where(isMostlyReal, a + b * ratio, a * ratio + b), where(isMostlyReal, b - a * ratio, b * ratio - a));
  return where(beside(equal(c, 0) & equal(d, 0)), dividend / 0, scaled * beside(1 / (large + small * ratio)));
}

Tensor complexOf(const Call& call, StringRef name, Type dtype) {
  Tensor x = call.get(name, dtype);
  return call.isComplex(name) ? x : join(x, x.constant(0));
}

bool givesComplex(const Call& call) { return isa<ComplexType>(getElementTypeOrSelf(call.op().getResult(0))); }

/// For an op whose result is complex. `body` gets the named arguments, promoted.
Rule arithmetic(SmallVector<StringRef> names, std::function<Tensor(const Call&, Operands)> body) {
  return [names = std::move(names), body = std::move(body)](const Call& call) -> Results {
    if (!givesComplex(call) || llvm::none_of(names, [&](StringRef name) { return call.isComplex(name); })) return {};
    Type dtype = widened(call.promote(names));
    return {body(call, llvm::map_to_vector(names, [&](StringRef name) { return complexOf(call, name, dtype); }))};
  };
}

Rule addition(StringRef first, StringRef second, bool subtract) {
  return arithmetic({first, second}, [subtract](const Call& call, Operands z) {
    Tensor term = z[1];
    if (call.has("alpha") && call.constant("alpha") != 1) term = multiply(term, complexOf(call, "alpha", term.dtype()));
    return subtract ? z[0] - term : z[0] + term;
  });
}

/// A real destination takes the real part, and a bool whether either part is set.
Rule assignment(StringRef source) {
  return [source](const Call& call) -> Results {
    if (givesComplex(call)) return {complexOf(call, source, call.dtype()).expand(call.sizes())};
    Tensor z = call[source];
    if (call.dtype().isInteger(1)) return {notEqual(partOf(z, 0), 0) | notEqual(partOf(z, 1), 0)};
    return {partOf(z, 0)};
  };
}

Rule reduction(bool averages) {
  return [averages](const Call& call) -> Results {
    if (!givesComplex(call)) return {};
    Tensor z = complexOf(call, "self", call.dtype());
    int64_t rank = z.rank() - 1;
    Dims dims = call.integers("dim");
    for (int64_t& dim : dims) dim += dim < 0 ? rank : 0;
    if (dims.empty() || rank == 0) dims = llvm::to_vector<4>(llvm::seq(rank));
    llvm::sort(dims);
    return {(averages ? z.mean(dims) : z.sum(dims)).reshape(call.sizes())};
  };
}

/// For a real op on the two parts.
Rule ofParts(Tensor (*body)(const Call&, const Tensor& real, const Tensor& imaginary)) {
  return [body](const Call& call) -> Results {
    if (givesComplex(call) || !call.isComplex("self")) return {};
    Tensor result = body(call, partOf(call["self"], 0), partOf(call["self"], 1));
    return result ? Results{result} : Results{};
  };
}

}  // namespace

const Rules& complexRules() {
  static const Rules kRules = [] {
    Rules rules;
    rules["copy"] = assignment("src");
    rules["clone"] = assignment("self");
    rules["fill"] = assignment("value");
    rules["zero"] = [](const Call& call) -> Results { return {call["self"].constant(0)}; };
    rules["add"] = addition("self", "other", false);
    rules["sub"] = addition("self", "other", true);
    rules["rsub"] = addition("other", "self", true);
    rules["mul"] = arithmetic({"self", "other"}, [](const Call&, Operands z) { return multiply(z[0], z[1]); });
    rules["div"] = arithmetic({"self", "other"}, [](const Call& call, Operands z) {
      // As eager's CUDA kernel does.
      if (!call.options().cuda || !call.isNumber("other")) return divide(z[0], z[1]);
      return multiply(z[0], divide(join(z[1].constant(1), z[1].constant(0)), z[1]));
    });
    rules["neg"] = arithmetic({"self"}, [](const Call&, Operands z) { return -z[0]; });
    rules["conj_physical"] = rules["_conj_physical"] =
        arithmetic({"self"}, [](const Call&, Operands z) { return conjugate(z[0]); });
    rules["where"] = arithmetic({"self", "other"}, [](const Call& call, Operands z) {
      return where(beside(call.get("condition", call.builder().getI1Type())), z[0], z[1]);
    });
    rules["sum"] = reduction(false);
    rules["mean"] = reduction(true);
    rules["complex"] = [](const Call& call) -> Results { return {join(call["real"], call["imag"])}; };
    rules["polar"] = [](const Call& call) -> Results {
      return {beside(call["abs"]) * join(apply<math::CosOp>(call["angle"]), apply<math::SinOp>(call["angle"]))};
    };
    rules["abs"] = ofParts(hypot);
    rules["angle"] = ofParts(
        [](const Call&, const Tensor& real, const Tensor& imaginary) { return apply<math::Atan2Op>(imaginary, real); });
    return rules;
  }();
  return kRules;
}

}  // namespace bide::decompose
