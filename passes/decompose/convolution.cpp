#include "passes/decompose/convolution.h"

#include "passes/decompose/depthwise.h"

using namespace mlir;

namespace bide::decompose {
namespace {

constexpr size_t kLowestRank = 4;
/// Below this, the transposes cost next to nothing.
constexpr int64_t kMinElements = int64_t{1} << 18;
/// A tensor that others can see keeps eager's layout, and so is needed in both. This many others make up for one.
constexpr int64_t kFreeForEachFixed = 3;

Exprs channelsLastStrides(ExprRange sizes) {
  Exprs moved(sizes);
  std::rotate(moved.begin() + 1, moved.begin() + 2, moved.end());
  Exprs strides = contiguousStrides(moved);
  std::rotate(strides.begin() + 1, strides.end() - 1, strides.end());
  return strides;
}

ViewType channelsLast(ViewType view, const Expr& offset = 0) {
  if (view.getSizes().size() < kLowestRank) return view;
  return ViewType::get(view.getContext(), view.getDtype(), view.getSizes(), channelsLastStrides(view.getSizes()),
                       offset);
}

bool isChannelsLast(ViewType view) { return channelsLast(view, view.getOffset()).getAddress() == view.getAddress(); }

/// Every state of the buffers that come from outside the graph, or leave it.
DenseSet<Value> findVisible(func::FuncOp function) {
  DenseSet<Value> visible(llvm::from_range, function.getArguments());
  visible.insert_range(function.front().getTerminator()->getOperands());
  auto writes = llvm::to_vector(function.getOps<InsertOp>());
  for (InsertOp write : writes) {
    if (visible.contains(write.getBase())) visible.insert(write);
  }
  for (InsertOp write : llvm::reverse(writes)) {
    if (visible.contains(write)) visible.insert(write.getBase());
  }
  return visible;
}

/// Without tensor cores, cuDNN is faster in the layout that it is given.
bool usesTensorCores(AtenOp op) { return !op.getArgs().contains("no_tensor_cores"); }

/// Whether eager's own choice was channels last. With one channel or one position, a layout does not show that.
bool showsChannelsLast(ViewType view) {
  ExprRange sizes = view.getSizes();
  return sizes.size() >= kLowestRank && sizes[1] != 1 && product(sizes.drop_front(2)) != 1 && isChannelsLast(view);
}

/// Operands and results go through memory as a library's do, since each element is read many times or costs as much.
Results generate(const Call& call, ArrayRef<Stored> operands) {
  auto read = [&](const Stored& stored) { return load(stored, call.builder()); };
  Results results = convolveDepthwise(call, llvm::map_to_vector(operands, read));
  for (auto [result, output] : llvm::zip(results, call.outputs())) {
    result = read(store(result.to(output.getDtype()), channelsLastStrides(output.getSizes())));
  }
  return results;
}

/// Whether cuDNN is faster with channels first, even if each operand and result has to be transposed. With channels
/// last it has direct kernels only for groups whose width is a power of two, and takes twice as long for others.
bool prefersChannelsFirst(const Call& call) {
  constexpr int64_t kNarrowest = 4;
  if (!call.has("groups") || call.integer("groups") == 1 || call.flag("transposed") || !usesTensorCores(call.op()))
    return false;
  Exprs weight = call["weight"].sizes();
  Expr elements = call["input"].numel();
  if (weight.size() != kLowestRank || weight[2] * weight[3] == 1 || !elements.isConstant() ||
      elements.constantPart() < kMinElements) {
    return false;
  }
  int64_t width = weight[1].estimate();
  if (width == 1 || weight[0] != width * call.integer("groups")) return false;
  if (width < kNarrowest || !llvm::isPowerOf2_64(width)) return true;
  if (width != kNarrowest || bytesPerElement(call["input"].dtype()) != 2 || !call.has("output_mask") ||
      call.integers("output_mask")[1] == 0) {
    return false;
  }
  // The kernel for that weight's gradient takes its time by the position, whatever the channels. In nanoseconds:
  constexpr double kPerPosition = 4;
  constexpr double kPerElement = 0.017;
  constexpr double kForLaunches = 60'000;
  auto gradients = static_cast<double>(call["grad_output"].numel().estimate());
  return kPerPosition * gradients / static_cast<double>(weight[0].estimate()) >
         (kPerElement * static_cast<double>(elements.constantPart())) + kForLaunches;
}

Results convolveChannelsFirst(const Call& call) {
  auto planar = [](ViewType view, const Expr& offset = 0) {
    return ViewType::get(view.getContext(), view.getDtype(), view.getSizes(), contiguousStrides(view.getSizes()),
                         offset);
  };
  SmallVector<Stored> operands;
  for (Value input : call.op().getInputs()) {
    auto read = input.getDefiningOp<ExtractOp>();
    if (!read) continue;
    ViewType layout = read.getLayout();
    ViewType wanted = planar(layout, layout.getOffset());
    operands.push_back(wanted.getAddress() == layout.getAddress()
                           ? Stored{.flat = read.getSource(), .layout = wanted}
                           : store({call.builder(), input, layout.getDtype()}, wanted.getStrides()));
  }
  return call.callLibrary(operands, llvm::map_to_vector(call.outputs(), [&](ViewType view) { return planar(view); }));
}

Results convolve(const Call& call) {
  bool generated = call.options().gpu && isSmallDepthwise(call);
  bool wanted = (call.options().channelsLast && usesTensorCores(call.op())) ||
                llvm::any_of(call.outputs(), showsChannelsLast) ||
                (generated && showsChannelsLast(call.layout("input")));
  if (!call.op().getMutated().empty() || !wanted) return {};
  if (call.options().gpu && prefersChannelsFirst(call)) return convolveChannelsFirst(call);
  SmallVector<Stored> operands;
  bool changes = !llvm::all_of(call.outputs(), isChannelsLast);
  for (Value input : call.op().getInputs()) {
    auto read = input.getDefiningOp<ExtractOp>();
    if (!read) continue;
    ViewType layout = read.getLayout();
    if (isChannelsLast(layout)) {
      operands.push_back({.flat = read.getSource(), .layout = channelsLast(layout, layout.getOffset())});
    } else {
      operands.push_back(store({call.builder(), input, layout.getDtype()}, channelsLastStrides(layout.getSizes())));
      changes = true;
    }
  }
  if (generated) return generate(call, operands);
  if (!changes) return {};
  return call.callLibrary(operands,
                          llvm::map_to_vector(call.outputs(), [](ViewType view) { return channelsLast(view); }));
}

}  // namespace

bool prefersChannelsLast(func::FuncOp function, bool gpu) {
  DenseSet<Value> visible = findVisible(function);
  int64_t free = 0;
  int64_t fixed = 0;
  bool hasWindows = false;
  for (AtenOp op : function.getOps<AtenOp>()) {
    StringRef name = ruleName(op.getCallee());
    auto weight = op.getArgs().getAs<OperandAttr>("weight");
    if ((name != "convolution" && name != "convolution_backward") || !weight || !usesTensorCores(op)) continue;
    Exprs kernel = sizesOf(op.getInputs()[weight.getIndex()]);
    if (kernel.size() < kLowestRank) continue;
    // cuDNN would make a second plan for each new shape, which can take longer than many steps.
    auto varies = [](Type result) { return !product(sizesOf(result)).isConstant(); };
    if (gpu && (llvm::any_of(op.getResultTypes(), varies) || varies(op.getInputs()[0].getType()))) return false;
    // A convolution over single positions is a matmul in either layout.
    hasWindows |= product(ExprRange(kernel).drop_front(2)) != 1;
    auto count = [&](Value flat, ViewType layout) {
      // cuDNN transposes a weight in any case.
      bool isWeight = layout.getSizes() == ExprRange(kernel);
      if (isChannelsLast(layout) || (isWeight && gpu)) return;
      (isWeight || visible.contains(flat) ? fixed : free) += product(layout.getSizes()).estimate();
    };
    for (Value input : op.getInputs()) {
      if (auto read = input.getDefiningOp<ExtractOp>()) count(read.getSource(), read.getLayout());
    }
    for (Operation* user : op->getUsers()) {
      if (auto write = dyn_cast<InsertOp>(user)) count(write, write.getLayout());
    }
  }
  return hasWindows && free >= std::max(kMinElements, kFreeForEachFixed * fixed);
}

void addConvolutionRules(Rules& rules) { rules["convolution"] = rules["convolution_backward"] = convolve; }

}  // namespace bide::decompose
