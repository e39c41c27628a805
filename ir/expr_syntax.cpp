// The text form of expressions:  sum := product (('+' | '-') product)*;  product := unary (('*' | 'floordiv' | 'mod')
// unary)*
#include "ir/dialect.h"

using namespace mlir;

namespace bide {
namespace {

constexpr int kMaxNesting = 64;
constexpr int kMaxVariable = 1 << 20;
constexpr size_t kMaxTerms = 1024;

FailureOr<Expr> parseSum(AsmParser& parser, int depth);

FailureOr<Expr> parseUnary(AsmParser& parser, int depth) {
  SMLoc location = parser.getCurrentLocation();
  if (depth > kMaxNesting) return parser.emitError(location, "expression nests deeper than ") << kMaxNesting;
  if (succeeded(parser.parseOptionalMinus())) {
    FailureOr<Expr> operand = parseUnary(parser, depth + 1);
    return failed(operand) ? operand : *operand * -1;
  }
  if (succeeded(parser.parseOptionalLParen())) {
    FailureOr<Expr> inner = parseSum(parser, depth + 1);
    if (failed(inner) || parser.parseRParen()) return failure();
    return inner;
  }
  StringRef name;
  if (succeeded(parser.parseOptionalKeyword(&name))) {
    int index = 0;
    uint32_t hint = 0;
    auto [number, suffix] = name.drop_front().split('_');
    bool badHint = name.contains('_') && (name[0] != 's' || suffix.getAsInteger(10, hint));
    if ((name[0] != 'd' && name[0] != 's') || number.getAsInteger(10, index) || index > kMaxVariable || badHint) {
      return parser.emitError(location, "expected a dimension (d0) or a symbol (s0), not '") << name << "'";
    }
    return name[0] == 'd' ? Expr::dim(index) : Expr::symbol(index, hint);
  }
  int64_t value = 0;
  if (parser.parseInteger(value)) return failure();
  return Expr(value);
}

FailureOr<Expr> parseProduct(AsmParser& parser, int depth) {
  FailureOr<Expr> result = parseUnary(parser, depth);
  while (succeeded(result)) {
    SMLoc location = parser.getCurrentLocation();
    StringRef word;
    if (failed(parser.parseOptionalStar()) && failed(parser.parseOptionalKeyword(&word, {"floordiv", "mod"}))) break;
    FailureOr<Expr> rhs = parseUnary(parser, word.empty() ? depth : ++depth);
    if (failed(rhs)) return failure();
    if (word.empty()) {
      result = *result * *rhs;
      if (result->terms().size() > kMaxTerms) return parser.emitError(location, "more terms than ") << kMaxTerms;
    } else if (rhs->usesDims() || (rhs->isConstant() && rhs->constantPart() <= 0)) {
      return parser.emitError(location, "cannot divide by ") << rhs->str();
    } else {
      result = word == "mod" ? Ranges().mod(*result, *rhs) : Ranges().div(*result, *rhs);
    }
  }
  return result;
}

FailureOr<Expr> parseSum(AsmParser& parser, int depth) {
  FailureOr<Expr> result = parseProduct(parser, depth);
  while (succeeded(result)) {
    bool subtract = succeeded(parser.parseOptionalMinus());
    if (!subtract && failed(parser.parseOptionalPlus())) break;
    FailureOr<Expr> rhs = parseProduct(parser, depth);
    if (failed(rhs)) return failure();
    result = subtract ? *result - *rhs : *result + *rhs;
  }
  return result;
}

}  // namespace

FailureOr<Expr> parseExpr(AsmParser& parser) { return parseSum(parser, 0); }

FailureOr<Exprs> parseExprs(AsmParser& parser) {
  Exprs exprs;
  auto parseOne = [&]() -> ParseResult {
    FailureOr<Expr> expr = parseExpr(parser);
    if (succeeded(expr)) exprs.push_back(*expr);
    return failure(failed(expr));
  };
  if (parser.parseCommaSeparatedList(AsmParser::Delimiter::Square, parseOne)) return failure();
  return exprs;
}

void printExprs(AsmPrinter& printer, ExprRange exprs) {
  printer << "[";
  llvm::interleaveComma(exprs, printer, [&](const Expr& expr) { printer << expr.str(); });
  printer << "]";
}

}  // namespace bide
