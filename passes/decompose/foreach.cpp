// Foreach ops, as the ordinary op on each element of their lists.
#include "passes/decompose/rule.h"

using namespace mlir;

namespace bide::decompose {
namespace {

/// Applies `rule` to each element. `numberName` is what the ordinary op calls the foreach op's scalar.
Rule forEach(Rule rule, StringRef numberName) {
  return [rule = std::move(rule), numberName](const Call& call) -> Results {
    Results results;
    for (size_t i = 0; i < call.outputs().size(); ++i) {
      NamedAttrList args;
      for (NamedAttribute arg : call.args()) {
        StringRef name = arg.getName();
        auto list = dyn_cast<ArrayAttr>(arg.getValue());
        if (list && list.size() != call.outputs().size()) return {};
        // A tensor of scalars lives on the host.
        if (name == "scalars" && !list) return {};
        if (name == "scalar" || name == "scalars" || name == "other") name = numberName;
        if (name == "tensors1") name = "end";
        if (name == "weights") name = "weight";
        args.set(name, list ? list[i] : arg.getValue());
      }
      Results one = rule(call.part(args.getDictionary(call.builder().getContext()), i));
      if (one.size() != 1) return {};
      results.push_back(one[0]);
    }
    return results;
  };
}

Results updateScale(const Call& call) {
  Tensor scale = call["self"];
  Type f64 = call.builder().getF64Type();
  Tensor overflowed = notEqual(call["found_inf"], 0);
  Tensor streak = call["growth_tracker"] + 1;
  Tensor grows = equal(streak, streak.count(call.integer("growth_interval")));
  auto times = [&](StringRef factor) { return (scale.to(f64) * call.get(factor, f64)).to(scale.dtype()); };
  Tensor grown = times("scale_growth_factor");
  grown = where(grows & (abs(grown) < kInfinity), grown, scale);
  return {where(overflowed, times("scale_backoff_factor"), grown), where(overflowed | grows, 0, streak)};
}

Results checkAndUnscale(const Call& call) {
  Results results;
  Tensor found = call["found_inf"].reshape({});
  for (const Tensor& grad : call.list("self")) {
    Tensor x = grad.widen();
    found = where((abs(x) < kInfinity).reduce(ReduceKind::Min, x.allDims()).reshape({}), found, 1);
    results.push_back(x * call.get("inv_scale", x.dtype()).reshape({}));
  }
  results.push_back(found);
  return results;
}

}  // namespace

void addForeachRules(Rules& rules) {
  auto add = [&](StringRef name, StringRef numberName, StringRef ordinary = {}) {
    Rule rule = forEach(rules.at(ordinary.empty() ? name : ordinary), numberName);
    rules[("_foreach_" + name).str()] = std::move(rule);
  };
  for (StringRef name :
       {"abs", "acos", "add",     "asin",    "atan",  "ceil",  "copy",       "cos",   "cosh",  "div",
        "erf", "erfc", "exp",     "expm1",   "floor", "frac",  "log",        "log10", "log1p", "log2",
        "mul", "neg",  "maximum", "minimum", "pow",   "round", "reciprocal", "rsqrt", "sign",  "sigmoid",
        "sin", "sinh", "sqrt",    "sub",     "tan",   "tanh",  "trunc",      "zero"}) {
    add(name, "other");
  }
  add("addcmul", "value");
  add("addcdiv", "value");
  add("lerp", "weight");
  add("clamp_min", "min");
  add("clamp_max", "max");
  add("norm", "ord", "linalg_vector_norm");
  add("max", "other", "amax");
  rules["_amp_update_scale"] = updateScale;
  rules["_amp_foreach_non_finite_check_and_unscale"] = checkAndUnscale;
}

}  // namespace bide::decompose
