#include "passes/decompose/rule.h"

using namespace mlir;

namespace bide::decompose {
namespace {

/// Bool < integer < float.
int kindOf(Type dtype) {
  if (!dtype) return -1;
  if (isa<FloatType>(dtype)) return 2;
  return dtype.isInteger(1) ? 0 : 1;
}

Type promoteTypes(Type a, Type b) {
  if (a == b || kindOf(a) != kindOf(b)) return kindOf(a) > kindOf(b) ? a : b;
  if (bytesPerElement(a) != bytesPerElement(b)) return bytesPerElement(a) > bytesPerElement(b) ? a : b;
  Builder builder(a.getContext());
  return isa<FloatType>(a) ? Type(builder.getF32Type()) : builder.getI16Type();
}

}  // namespace

Call Call::part(DictionaryAttr args, size_t output) const {
  Call result = *this;
  result.args_ = args;
  result.outputs_ = outputs_.slice(output, 1);
  return result;
}

bool Call::has(StringRef name) const { return args_.get(name) && !isa<UnitAttr>(args_.get(name)); }

bool Call::isComplex(StringRef name) const {
  return args_.getAs<DenseF64ArrayAttr>(name) || (layout(name) && isa<ComplexType>(layout(name).getDtype()));
}

Tensor Call::toTensor(Attribute attr) const {
  if (auto parts = dyn_cast_if_present<DenseF64ArrayAttr>(attr)) {
    require(parts.size() == 2);
    Tensor real = Tensor(builder_, {}, builder_.getF64Type()).constant(parts[0]);
    return where(equal(Tensor::index(builder_, Expr(2), Expr::dim(0)), 0), real, parts[1]);
  }
  if (isa_and_present<IntegerAttr, FloatAttr>(attr)) {
    auto number = cast<TypedAttr>(attr);
    return Tensor::splat(builder_, arith::ConstantOp::create(builder_, number), number.getType());
  }
  auto operand = dyn_cast_if_present<OperandAttr>(attr);
  if (!operand) return {};
  Value value = op_.getInputs()[operand.getIndex()];
  if (auto extract = value.getDefiningOp<ExtractOp>()) {
    ViewType view = extract.getLayout().asReal();
    if (view == extract.getLayout()) return {builder_, value, view.getDtype()};
    Tensor parts(builder_, ExtractOp::create(builder_, view.getValueType(), extract.getSource(), view),
                 view.getDtype());
    if (!llvm::is_contained(integers("conjugated"), operand.getIndex())) return parts;
    return where(equal(parts.positions(-1), 0), parts, -parts);
  }
  Tensor number = Tensor::splat(builder_, value, value.getType());
  return operand.getDtype() ? number.to(operand.getDtype()) : number;
}

SmallVector<Tensor> Call::list(StringRef name) const {
  require(args_.getAs<ArrayAttr>(name) != nullptr);
  return llvm::map_to_vector(args_.getAs<ArrayAttr>(name), [&](Attribute attr) { return toTensor(attr); });
}

Tensor Call::get(StringRef name, Type dtype, double otherwise) const {
  return has(name) ? (*this)[name].to(dtype) : Tensor(builder_, {}, dtype).constant(otherwise);
}

bool Call::isNumber(StringRef name) const { return has(name) && !layout(name); }

ViewType Call::layout(StringRef name) const {
  auto operand = args_.getAs<OperandAttr>(name);
  auto extract = operand ? op_.getInputs()[operand.getIndex()].getDefiningOp<ExtractOp>() : ExtractOp();
  return extract ? extract.getLayout() : ViewType();
}

std::optional<double> Call::constant(StringRef name) const {
  if (auto number = args_.getAs<FloatAttr>(name)) return number.getValueAsDouble();
  if (args_.getAs<IntegerAttr>(name)) return static_cast<double>(integer(name));
  return std::nullopt;
}

int64_t Call::integer(StringRef name) const {
  Dims values = integers(name);
  require(!values.empty());
  return values.front();
}

Dims Call::integers(StringRef name) const {
  Dims values;
  auto add = [&](Attribute attr) {
    if (auto number = dyn_cast_if_present<IntegerAttr>(attr)) {
      values.push_back(number.getType().isInteger(1) ? number.getValue().getBoolValue() : number.getInt());
    }
  };
  if (auto array = args_.getAs<ArrayAttr>(name)) llvm::for_each(array, add);
  add(args_.get(name));
  return values;
}

StringRef Call::text(StringRef name) const {
  auto attr = args_.getAs<StringAttr>(name);
  return attr ? attr.getValue() : "";
}

Type Call::defaultFloat() const {
  auto attr = args_.getAs<TypeAttr>("default_dtype");
  return attr ? attr.getValue() : builder_.getF32Type();
}

/// Tensors with dimensions outrank 0-dim ones, and those outrank numbers, unless the lesser is of a higher kind.
Type Call::promote(ArrayRef<StringRef> names) const {
  std::array<Type, 3> byRank;
  for (StringRef name : names) {
    if (!has(name)) continue;
    auto operand = args_.getAs<OperandAttr>(name);
    if (ViewType view = layout(name)) {
      Type& slot = byRank.at(view.getSizes().empty() ? 1 : 0);
      slot = promoteTypes(slot, realType(view.getDtype()));
    } else if (operand && operand.getDtype()) {
      byRank[1] = promoteTypes(byRank[1], operand.getDtype());
    } else if (isComplex(name)) {
      byRank[2] = defaultFloat();
    } else {
      require(operand || isa<IntegerAttr, FloatAttr>(args_.get(name)));
      Type type = operand ? op_.getInputs()[operand.getIndex()].getType() : args_.getAs<TypedAttr>(name).getType();
      byRank[2] = promoteTypes(byRank[2], isa<FloatType>(type) ? defaultFloat() : type);
    }
  }
  require(llvm::any_of(byRank, [](Type type) { return type != nullptr; }));
  return *llvm::max_element(byRank, [](Type a, Type b) { return kindOf(a) < kindOf(b); });
}

Tensor Call::checked(const Tensor& index, const Expr& size, bool wrapNegative) const {
  Tensor wide = index.to(builder_.getI64Type());
  if (wrapNegative) wide = where(wide < 0, wide + wide.count(size), wide);
  Value code = arith::ConstantIntOp::create(builder_, builder_.getI64Type(), static_cast<int64_t>(op_.getNode()));
  return wide.with(CheckIndexOp::create(builder_, wide.value(), ExprRange(size), code, Value()));
}

Results Call::callLibrary(ArrayRef<Stored> operands, ArrayRef<ViewType> results) const {
  SmallVector<Type> layouts =
      llvm::map_to_vector(operands, [](const Stored& operand) -> Type { return operand.layout; });
  llvm::append_range(layouts, results);
  auto types = llvm::map_to_vector(
      results, [](ViewType view) -> Type { return tensorType(product(view.getSizes()), signless(view.getDtype())); });
  auto call =
      CallOp::create(builder_, types, op_.getCallee(), llvm::map_to_vector(operands, std::mem_fn(&Stored::flat)),
                     builder_.getTypeArrayAttr(layouts), ArrayRef<int32_t>(), op_.getNode(), ArrayRef<int32_t>(),
                     multipliesOnTensorCores(op_));
  Results values;
  for (auto [flat, view] : llvm::zip(call.getOutputs(), results))
    values.push_back(load({.flat = flat, .layout = view}, builder_));
  return values;
}

Stored store(const Tensor& x, ExprRange denseStrides) {
  return {.flat = PackOp::create(x.builder(), tensorType(x.numel(), signless(x.dtype())), x.value(), denseStrides),
          .layout = ViewType::get(x.dtype().getContext(), x.dtype(), x.sizes(), denseStrides, 0)};
}

Tensor load(const Stored& stored, ImplicitLocOpBuilder& builder) {
  ViewType view = stored.layout;
  return Tensor(builder, stored.flat, view.getDtype()).reindex(view.getSizes(), view.getAddress());
}

Type widened(Type dtype) {
  return isa<FloatType>(dtype) && !dtype.isF64() ? Float32Type::get(dtype.getContext()) : dtype;
}

Rule pointwise(SmallVector<StringRef> names, Promotion promotion, std::function<Tensor(const Call&, Operands)> body) {
  return [names = std::move(names), promotion, body = std::move(body)](const Call& call) -> Results {
    Type common = call.promote(names);
    if (promotion == Promotion::ToFloat && !isa<FloatType>(common)) common = call.defaultFloat();
    auto operands = llvm::map_to_vector(
        names, [&](StringRef name) { return call.has(name) ? call[name].to(common).widen() : Tensor(); });
    Tensor result = body(call, operands);
    if (!result) return {};
    return {result.isBool() ? result : result.to(common)};
  };
}

bool gathersSlowly(const Call& call, StringRef name) {
  constexpr int64_t kManyElements = 1 << 18;
  require(call.layout(name) && call[name].rank() > 0);
  return !call.options().gpu && !call.options().channelsLast && call.layout(name).getStrides().back() == 1 &&
         std::max(call[name].numel().estimate(), product(call.sizes()).estimate()) >= kManyElements;
}

StringRef ruleName(StringRef callee) {
  StringRef name = callee.split('.').first;
  if (!name.ends_with("__")) name.consume_back("_");
  return name;
}

const Rules& allRules() {
  static const Rules kRules = [] {
    Rules rules;
    for (auto* add : {addActivationRules, addArithmeticRules, addAttentionRules, addConvolutionRules, addIndexingRules,
                      addLossRules, addMathRules, addMatmulRules, addNormRules, addOrderRules, addPoolingRules,
                      addResampleRules, addWindowRules, addRandomRules, addReductionRules, addShapeRules}) {
      add(rules);
    }
    addForeachRules(rules);
    return rules;
  }();
  return kRules;
}

}  // namespace bide::decompose
