#include "codegen/import/type_conversion.h"

using namespace mlir;

namespace bide {

using compiler::DType;
using compiler::Size;
using Token = Size::Token;

namespace {

template <typename T, typename Symbol, typename Divide, typename Modulo>
T interpret(ArrayRef<Token> program, Symbol symbol, Divide divide, Modulo modulo) {
  SmallVector<T, 8> stack;
  for (const Token& token : program) {
    if (token.kind == Token::Kind::Constant || token.kind == Token::Kind::Symbol) {
      stack.push_back(token.kind == Token::Kind::Constant ? T(token.value) : symbol(token));
      continue;
    }
    T rhs = stack.pop_back_val();
    T& lhs = stack.back();
    switch (token.kind) {
      case Token::Kind::Add: lhs += rhs; break;
      case Token::Kind::Multiply: lhs *= rhs; break;
      case Token::Kind::Divide: lhs = divide(lhs, rhs); break;
      default: lhs = modulo(lhs, rhs);
    }
  }
  return stack.back();
}

void append(const Expr& expr, std::vector<Token>& program) {
  program.push_back({.kind = Token::Kind::Constant, .value = expr.constantPart()});
  for (const Term& term : expr.terms()) {
    program.push_back({.kind = Token::Kind::Constant, .value = term.coefficient});
    for (const Atom& atom : term.factors) {
      if (atom.isDivision()) {
        append(atom.lhs, program);
        append(atom.rhs, program);
        program.push_back({.kind = atom.kind == Atom::Kind::Div ? Token::Kind::Divide : Token::Kind::Modulo});
      } else {
        program.push_back({.kind = Token::Kind::Symbol, .value = atom.index, .hint = atom.hint});
      }
      program.push_back({.kind = Token::Kind::Multiply});
    }
    program.push_back({.kind = Token::Kind::Add});
  }
}

}  // namespace

Size Size::symbol(int index, int64_t factor) { return toSize(Expr::symbol(index) * factor); }

int64_t Size::run(std::span<const int64_t> symbols) const {
  // A size of zero can end up as a divisor, in expressions that then count nothing.
  return interpret<int64_t>(
      program, [&](const Token& token) { return symbols[token.value]; },
      [](int64_t a, int64_t b) { return b == 0 ? 0 : llvm::divideFloorSigned(a, b); },
      [](int64_t a, int64_t b) { return b == 0 ? 0 : llvm::mod(a, b); });
}

Expr toExpr(const Size& size) {
  if (size.program.empty()) return size.constant;
  return interpret<Expr>(
      size.program, [](const Token& token) { return Expr::symbol(static_cast<int>(token.value), token.hint); },
      [](const Expr& a, const Expr& b) { return Ranges().div(a, b); },
      [](const Expr& a, const Expr& b) { return Ranges().mod(a, b); });
}

Size toSize(const Expr& expr) {
  Size size(expr.constantPart());
  if (!expr.isConstant()) append(expr, size.program);
  return size;
}

Type toType(MLIRContext* context, DType dtype) {
  Builder builder(context);
  switch (dtype) {
    case DType::Bool: return builder.getI1Type();
    case DType::UInt8: return builder.getIntegerType(8, false);
    case DType::UInt16: return builder.getIntegerType(16, false);
    case DType::UInt32: return builder.getIntegerType(32, false);
    case DType::UInt64: return builder.getIntegerType(64, false);
    case DType::Int8: return builder.getI8Type();
    case DType::Int16: return builder.getI16Type();
    case DType::Int32: return builder.getI32Type();
    case DType::Int64: return builder.getI64Type();
    case DType::Float16: return builder.getF16Type();
    case DType::BFloat16: return builder.getBF16Type();
    case DType::Float32: return builder.getF32Type();
    case DType::Float64: return builder.getF64Type();
    case DType::Float8E4M3: return builder.getType<Float8E4M3FNType>();
    case DType::Float8E5M2: return builder.getType<Float8E5M2Type>();
    case DType::Complex64: return ComplexType::get(builder.getF32Type());
    case DType::Complex128: return ComplexType::get(builder.getF64Type());
  }
  llvm_unreachable("unknown dtype");
}

compiler::View toView(ViewType view, int buffer) {
  compiler::View result{.buffer = buffer, .dtype = DType::Complex128, .offset = toSize(view.getOffset())};
  while (result.dtype != DType::Bool && toType(view.getContext(), result.dtype) != view.getDtype()) {
    result.dtype = static_cast<DType>(static_cast<int>(result.dtype) - 1);
  }
  llvm::append_range(result.sizes, llvm::map_range(view.getSizes(), toSize));
  llvm::append_range(result.strides, llvm::map_range(view.getStrides(), toSize));
  return result;
}

}  // namespace bide
