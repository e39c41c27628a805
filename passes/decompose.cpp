#include "llvm/Support/CrashRecoveryContext.h"
#include "passes/decompose/convolution.h"
#include "passes/decompose/reinterpret.h"
#include "passes/decompose/rule.h"
#include "passes/passes.h"

using namespace mlir;

namespace bide {
#define GEN_PASS_DEF_DECOMPOSE
#include "passes/passes.h.inc"

namespace {

/// Dtypes that kernels compute with. The wider unsigned integers and the 8-bit floats are only moved and converted.
bool isComputable(Type dtype) { return !isFloat8(dtype) && (!dtype.isUnsignedInteger() || dtype.isUnsignedInteger(8)); }

bool isComplex(AtenOp op) {
  auto holdsComplex = [](Type type) { return isa<ComplexType>(getElementTypeOrSelf(type)); };
  return llvm::any_of(op->getOperandTypes(), holdsComplex) || llvm::any_of(op->getResultTypes(), holdsComplex) ||
         llvm::any_of(op.getArgs(),
                      [](NamedAttribute argument) { return isa<DenseF64ArrayAttr>(argument.getValue()); });
}

bool broadcastsTo(ExprRange from, ExprRange to) {
  return from.size() <= to.size() && llvm::all_of(llvm::zip(llvm::reverse(from), llvm::reverse(to)), [](auto sizes) {
           return std::get<0>(sizes) == 1 || std::get<0>(sizes) == std::get<1>(sizes);
         });
}

/// An ATen op as functionalization left it, between the extracts of its inputs and the inserts of its results.
struct Site {
  AtenOp op;
  SmallVector<ExtractOp> reads;
  SmallVector<InsertOp> writes;
};

FailureOr<Site> findSite(AtenOp op) {
  Site site{.op = op};
  for (Value input : op.getInputs()) {
    if (input.getType().isIntOrFloat()) continue;
    site.reads.push_back(input.getDefiningOp<ExtractOp>());
    if (!site.reads.back()) return op.emitOpError("needs tensor inputs that come from extracts");
  }
  for (Value output : op.getOutputs()) {
    site.writes.push_back(output.hasOneUse() ? dyn_cast<InsertOp>(*output.user_begin()) : InsertOp());
    if (!site.writes.back()) return op.emitOpError("needs results that each go to one insert");
  }
  return site;
}

decompose::Results applyRule(ImplicitLocOpBuilder& builder, Site& site, const decompose::Options& options) {
  if (site.op.getOpaque() || site.writes.empty()) return {};
  auto outputs = llvm::map_to_vector(site.writes, [](InsertOp write) { return write.getLayout().asReal(); });
  auto isEmpty = [](ViewType view) { return product(view.getSizes()) == 0; };
  decompose::Results results;
  const decompose::Rules& rules = isComplex(site.op) ? decompose::complexRules() : decompose::allRules();
  auto rule = rules.find(decompose::ruleName(site.op.getCallee()));
  if (llvm::all_of(outputs, isEmpty)) {
    for (ViewType output : outputs) results.emplace_back(builder, Value(), output.getDtype());
  } else if (rule != rules.end() && !isEmpty(outputs[0])) {
    StringRef name = rule->first();
    bool skipsEmpty = llvm::is_contained({"cat", "cudnn_batch_norm_backward", "native_batch_norm_backward",
                                          "log_sigmoid_backward", "_embedding_bag_backward"},
                                         name);
    bool onlyMoves = llvm::is_contained({"copy", "clone", "cat", "fill", "repeat", "zero"}, name);
    auto suits = [&](ViewType view) {
      return (onlyMoves || isComputable(view.getDtype())) && (skipsEmpty || !isEmpty(view));
    };
    bool suitsReads = llvm::all_of(site.reads, [&](ExtractOp read) { return suits(read.getLayout()); });
    auto suitsWrite = [&](InsertOp write) {
      ViewType view = write.getLayout().asReal();
      return isEmpty(view) || suits(view) || (write != site.writes[0] && write.use_empty());
    };
    if (!suitsReads || !llvm::all_of(site.writes, suitsWrite)) return {};
    results = rule->second(decompose::Call(builder, site.op, outputs, options));
  }
  if (results.size() != outputs.size()) return {};
  for (auto [result, output] : llvm::zip(results, outputs)) {
    ExprRange sizes = output.getSizes();
    if (product(sizes) == 0) result = result.constant(0);
    if (isa<Float8E4M3FNType>(output.getDtype()) && site.op.getArgs().contains("saturates")) {
      constexpr double kLargest = 448;
      if (result.dtype() != output.getDtype())
        result = minimum(maximum(result.to(builder.getF32Type()), -kLargest), kLargest);
    }
    result = result.to(output.getDtype());
    result = broadcastsTo(result.sizes(), sizes) ? result.expand(sizes) : result.reshape(sizes);
  }
  return results;
}

/// The eager kernel works on memory, so the call takes the place of the extracts and inserts as well.
/// Views of one buffer share one input, so that they still alias when the kernel runs.
void replaceByCall(ImplicitLocOpBuilder& builder, Site& site) {
  llvm::MapVector<Value, int32_t> inputs;
  SmallVector<int32_t> sources;
  SmallVector<Type> layouts;
  for (ExtractOp read : site.reads) {
    sources.push_back(inputs.try_emplace(read.getSource(), static_cast<int32_t>(inputs.size())).first->second);
    layouts.push_back(read.getLayout());
  }
  if (inputs.size() == sources.size()) sources.clear();

  SmallVector<Type> types;
  for (InsertOp write : ArrayRef(site.writes).drop_back(site.op.getMutated().size())) {
    layouts.push_back(write.getLayout());
    types.push_back(write.getType());
  }
  size_t newOutputs = types.size();
  SmallVector<size_t> resultOfWrite = llvm::to_vector(llvm::seq(newOutputs));
  SmallVector<int32_t> mutated;
  for (int32_t index : site.op.getMutated()) {
    Value flat = site.op.getInputs()[index].getDefiningOp<ExtractOp>().getSource();
    auto* known = llvm::find(mutated, inputs[flat]);
    resultOfWrite.push_back(newOutputs + (known - mutated.begin()));
    if (known != mutated.end()) continue;
    mutated.push_back(inputs[flat]);
    types.push_back(flat.getType());
  }
  auto call = CallOp::create(builder, types, site.op.getCallee(), llvm::to_vector(inputs.keys()),
                             builder.getTypeArrayAttr(layouts), mutated, site.op.getNode(), sources,
                             decompose::multipliesOnTensorCores(site.op));
  if (site.op.getOpaque()) call->setAttr("opaque", builder.getUnitAttr());
  for (auto [write, result] : llvm::zip(site.writes, resultOfWrite)) {
    write.replaceAllUsesWith(call.getResult(result));
    write.erase();
  }
}

/// A result that is read from a scatter into its own buffer is in place already.
void skipInsertOfScatter(InsertOp write) {
  auto read = write.getValue().getDefiningOp<ExtractOp>();
  auto scatter = read ? read.getSource().getDefiningOp<ScatterOp>() : ScatterOp();
  if (scatter && scatter.getBase() == write.getBase() && read.getLayout() == write.getLayout())
    write.replaceAllUsesWith(scatter.getResult());
}

struct Decompose : impl::DecomposeBase<Decompose> {
  using DecomposeBase::DecomposeBase;

  void runOnOperation() override {
    if (getOperation().isExternal()) return;
    decompose::Options options{.cuda = cuda, .residentThreads = residentThreads, .gpu = cuda || simulated};
    options.channelsLast = decompose::prefersChannelsLast(getOperation(), options.gpu);
    for (AtenOp op : llvm::to_vector(getOperation().getOps<AtenOp>())) {
      FailureOr<Site> site = findSite(op);
      if (failed(site)) return signalPassFailure();
      ImplicitLocOpBuilder builder(op.getLoc(), op);
      decompose::Results results;
      bool fits = true;
      auto attempt = [&] {
        try {
          results = applyRule(builder, *site, options);
        } catch (const decompose::BadArguments&) {
          fits = false;
        }
      };
      // Only irdump enables this, for saved graphs: rules check only the commonest faults themselves.
      if (!llvm::CrashRecoveryContext().RunSafely(attempt) || !fits) {
        op.emitError("the arguments do not fit ") << op.getCalleeAttr();
        return signalPassFailure();
      }
      if (results.empty()) replaceByCall(builder, *site);
      for (auto [write, result] : llvm::zip(site->writes, results)) {
        write.getValueMutable().assign(result.value());
        write.setLayout(write.getLayout().asReal());
      }
      if (results.size() == 1) skipInsertOfScatter(site->writes[0]);
      op.erase();
    }
    eraseDeadOps(getOperation().front());
    for (Operation& op : llvm::make_early_inc_range(getOperation().front())) {
      if (auto write = dyn_cast<InsertOp>(op); write && failed(decompose::reinterpret(write)))
        return signalPassFailure();
      if (auto read = dyn_cast<ExtractOp>(op); read && failed(decompose::reinterpret(read))) return signalPassFailure();
    }
  }
};

}  // namespace
}  // namespace bide
