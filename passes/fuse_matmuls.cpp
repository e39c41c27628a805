#include "mlir/IR/IRMapping.h"
#include "passes/kernel_copier.h"
#include "passes/memory_flow.h"
#include "passes/passes.h"
#include "passes/short_math.h"
#include "passes/tensor_core_cost.h"

using namespace mlir;

namespace bide {
#define GEN_PASS_DEF_FUSEMATMULS
#include "passes/passes.h.inc"

namespace {

constexpr int64_t kLanes = 8;
/// A matmul moves down to its epilogue, and keeps its factors alive on the way.
constexpr int kMaxStepsPassed = 6;
constexpr int64_t kMaxColumnSums = 2;
constexpr int64_t kMaxTilesOfChunk = 16;
/// An epilogue's threads have few registers.
constexpr size_t kMaxOperations = 160;
constexpr double kMaxBytes = 20;

bool canTile(const Product& product) {
  // Only 16-bit numbers can be transposed on their way to the tensor cores.
  auto suits = [&](const Matrices& factor) {
    return factor.hasAlignedRows() || (!product.dtype().isF32() && factor.transposed().hasAlignedRows());
  };
  return suits(product.lhs) && suits(product.rhs.transposed()) && product.columns() % kLanes == 0 &&
         product.rows() > 1 && product.biasOffset % 2 == 0 &&
         std::max({product.rows(), product.columns(), product.terms()}) < int64_t{1} << 30;
}

/// The loads of a column reduction's partial results, if all that they do is to combine every chunk.
std::optional<SmallVector<LoadOp>> finalLoads(ColumnReduceOp reduce) {
  KernelOp kernel = reduce.getParentOp();
  Expr columns = kernel.getSpace()[1];
  Value partial = outerValue(reduce.getBuffer());
  SmallVector<LoadOp> loads;
  for (OpOperand& use : partial.getUses()) {
    auto reader = dyn_cast<KernelOp>(use.getOwner());
    if (!reader || reader.getSpace()[0] != columns || product(reader.getSpace()) != numelOf(partial) ||
        llvm::is_contained(reader.getTies(), use.getOperandNumber()))
      return std::nullopt;
    for (Operation* user : reader.getBody()->getArgument(use.getOperandNumber()).getUsers()) {
      auto load = dyn_cast<LoadOp>(user);
      auto combines = [&](Operation* op) {
        return isa<RowReduceOp>(op) && cast<RowReduceOp>(op).getKind() == reduce.getKind();
      };
      if (!load || load.getMask() || load.getAddress()[0] != Expr::dim(1) * columns + Expr::dim(0) ||
          !llvm::all_of(load->getUsers(), combines))
        return std::nullopt;
      loads.push_back(load);
    }
  }
  return loads;
}

/// Makes a final load take its share of `chunks` partial results, where it took one.
void regroup(LoadOp load, ReduceKind kind, int64_t chunks) {
  ExprRange space = load.getParentOp().getSpace();
  load.getBuffer().setType(BufferType::get(load.getContext(), load.getType(), space[0] * chunks));
  ImplicitLocOpBuilder builder(load.getLoc(), load);
  Value identity = arith::ConstantOp::create(builder, identityOf(kind, load.getType()));
  Value total;
  for (int64_t first = 0; first < chunks; first += space[1].constantPart()) {
    Expr chunk = Expr::dim(1) + first;
    Value exists = InRangeOp::create(builder, Exprs{chunk, chunks}, ValueRange());
    Value part = LoadOp::create(builder, load.getType(), load.getOperand(0), ExprRange(chunk * space[0] + Expr::dim(0)),
                                ValueRange(), exists);
    part = arith::SelectOp::create(builder, exists, part, identity);
    total = total ? combine(builder, kind, total, part) : part;
  }
  load.replaceAllUsesWith(total);
  load.erase();
}

/// A product with its epilogue, which may be none. The kernel is made first, so that the model can see its body.
class Candidate {
 public:
  Candidate(const Product& product, KernelOp epilogue)
      : product_(product), epilogue_(epilogue), body_(product_.call.getLoc(), product.space()) {}

  /// False if the epilogue does not fit.
  bool build() {
    ImplicitLocOpBuilder& builder = body_.builder();
    // A float32 is not rounded, so its bias is an op like any other.
    bool addsBias = product_.bias && !product_.dtype().isF32();
    Value lhs = body_.input(product_.lhs.flat);
    Value rhs = body_.input(product_.rhs.flat);
    element_ = ContractOp::create(builder, product_.dtype(), lhs, product_.lhs.layout, rhs, product_.rhs.layout,
                                  addsBias ? body_.input(product_.bias) : Value(), addsBias ? product_.biasOffset : 0);
    if (product_.bias && !addsBias) {
      Value bias = LoadOp::create(builder, product_.dtype(), body_.input(product_.bias),
                                  ExprRange(Expr::dim(1) + product_.biasOffset), ValueRange(), Value());
      element_ = arith::AddFOp::create(builder, element_, bias);
    }
    if (llvm::any_of(product_.result.getUsers(), [&](Operation* user) { return user != epilogue_; })) {
      StoreOp::create(builder, element_, body_.output(product_.result),
                      ExprRange(Expr::dim(0) * product_.columns() + Expr::dim(1)), ValueRange());
      replaced_.push_back(product_.result);
    }
    if (epilogue_ && !(fitsSpace() && addEpilogue())) return false;
    shortenMath(*builder.getInsertionBlock());
    eraseDeadOps(*builder.getInsertionBlock());
    return true;
  }

  /// The best width of a tile, and how long the kernel then takes; nothing if a row that is reduced fits in none.
  std::optional<std::pair<int64_t, double>> chooseTile(const Gpu& gpu) {
    Block& block = *body_.builder().getInsertionBlock();
    ElementWork work = ElementWork::of(block, body_.space(), kLanes);
    std::optional<std::pair<int64_t, double>> best;
    int64_t widest = gpu.hasWgmma && !product_.dtype().isF32() ? 256 : 128;
    int64_t narrowest = block.getOps<RowReduceOp>().empty() ? 64 : product_.columns();
    for (int64_t columns = widest; columns >= narrowest && work.bytes <= kMaxBytes; columns -= 64) {
      double time = tiledTime(product_, columns, work, gpu);
      if (!best || time < best->second) best = {columns, time};
    }
    return best;
  }

  void replace(int64_t tileColumns) {
    OpBuilder outer(epilogue_ ? epilogue_.getOperation() : product_.call.getOperation());
    KernelOp kernel = body_.finish(outer, finalLoads_.empty() ? 0 : kTileRows);
    kernel.setTile(ArrayRef{kTileRows, tileColumns});
    for (auto [load, kind] : finalLoads_) regroup(load, kind, chunks());
    for (auto [replaced, result] : llvm::zip(replaced_, kernel.getOutputs())) replaced.replaceAllUsesWith(result);
    if (epilogue_) epilogue_.erase();
    product_.call.erase();
  }

 private:
  int64_t chunks() const { return llvm::divideCeilSigned(product_.batch() * product_.rows(), kTileRows); }

  /// An output that takes over all of an operand only to save memory need not, if the product is then never stored.
  bool canUntie() {
    auto tied =
        llvm::filter_to_vector(epilogue_->getResults(), [](OpResult result) { return tiedOperand(result) != nullptr; });
    if (tied.empty()) return true;
    Value buffer = epilogue_.getOutputBuffer(tied[0].getResultNumber());
    auto store = buffer.hasOneUse() ? dyn_cast<StoreOp>(*buffer.user_begin()) : StoreOp();
    return tied.size() == 1 && replaced_.empty() && store && !store.getAccumulate() &&
           store.getAddress()[0] == denseAddress(epilogue_.getSpace()) &&
           numelOf(tied[0]) == product(epilogue_.getSpace()) && !containsAny<CheckIndexOp>(epilogue_);
  }

  bool fitsSpace() {
    Block& block = *epilogue_.getBody();
    auto sums = llvm::range_size(block.getOps<ColumnReduceOp>());
    if (sums > kMaxColumnSums || block.getOperations().size() > kMaxOperations || hasContraction(epilogue_) ||
        !canUntie())
      return false;
    if (sums == 0 && block.getOps<RowReduceOp>().empty())
      return product(epilogue_.getSpace()) == product(body_.space());
    return epilogue_.getSpace() == body_.space() &&
           (sums == 0 || product_.batch() == 1 || product_.rows() % kTileRows == 0);
  }

  /// A partial result for each band of tiles takes the place of one for each chunk.
  bool addColumnSums(ColumnReduceOp reduce, IRMapping& mapping) {
    std::optional<SmallVector<LoadOp>> loads = finalLoads(reduce);
    Type type = reduce.getValue().getType();
    if (!loads || loads->empty() || bytesPerElement(type) > 4 ||
        std::cmp_greater(epilogue_.getChunk(), kMaxTilesOfChunk * kTileRows))
      return false;
    for (LoadOp load : *loads) finalLoads_.emplace_back(load, reduce.getKind());
    mapping.map(reduce.getBuffer(), body_.output(tensorType(Expr(chunks() * product_.columns()), type)));
    replaced_.push_back(outerValue(reduce.getBuffer()));
    return true;
  }

  bool addEpilogue() {
    Ranges ranges(body_.space());
    Expr position = Expr::dim(0) * product_.columns() + Expr::dim(1);
    Expr length = epilogue_.getSpace()[1];
    IRMapping mapping;
    for (Operation& op : *epilogue_.getBody()) {
      if (auto reduce = dyn_cast<ColumnReduceOp>(op); reduce && !addColumnSums(reduce, mapping)) return false;
      for (Value operand : op.getOperands()) {
        if (mapping.contains(operand)) continue;
        Value outer = outerValue(operand);
        bool isOutput = outer.getDefiningOp() == epilogue_;
        mapping.map(operand, isOutput ? body_.output(outer) : body_.input(outer));
        if (isOutput) replaced_.push_back(outer);
      }
      Operation* clone = body_.builder().clone(op, mapping);
      setIndexExprs(clone, moveExprs(&op, {ranges.div(position, length), ranges.mod(position, length)}, body_.space()));
      auto load = dyn_cast<LoadOp>(op);
      if (!load || outerValue(load.getBuffer()) != product_.result) continue;
      if (!product_.isReadInPlace(cast<LoadOp>(clone))) return false;
      mapping.map(load, element_);
    }
    return true;
  }

  Product product_;
  KernelOp epilogue_;
  KernelBody body_;
  Value element_;
  SmallVector<Value> replaced_;
  SmallVector<std::pair<LoadOp, ReduceKind>> finalLoads_;
};

/// The kernel that is the first to read the product, if it comes soon.
KernelOp findEpilogue(const Product& product) {
  Operation* op = product.call;
  for (int passed = 0; passed <= kMaxStepsPassed && (op = op->getNextNode()) != nullptr; ++passed) {
    if (llvm::is_contained(op->getOperands(), product.result)) return dyn_cast<KernelOp>(op);
  }
  return {};
}

struct FuseMatmuls : impl::FuseMatmulsBase<FuseMatmuls> {
  using FuseMatmulsBase::FuseMatmulsBase;

  bool generate(const Product& matmul, KernelOp epilogue) {
    Gpu gpu{.processors = smCount, .architecture = architecture, .hasWgmma = wgmma};
    Candidate candidate(matmul, epilogue);
    std::optional<std::pair<int64_t, double>> tile = candidate.build() ? candidate.chooseTile(gpu) : std::nullopt;
    if (!tile) return false;
    if (!always) {
      ElementWork work = ElementWork::of(*epilogue.getBody(), epilogue.getSpace(), kLanes);
      double apart = libraryTime(matmul, gpu) + kernelTime(product(matmul.space()).estimate(), work, gpu);
      if (!isClearlyFaster(tile->second, apart)) return false;
    }
    candidate.replace(tile->first);
    return true;
  }

  void runOnOperation() override {
    if (getOperation().isExternal()) return;
    // Of a gated pair, the later one takes the epilogue, and reads the other's result as any operand.
    SmallVector<CallOp> calls(getOperation().getOps<CallOp>());
    for (CallOp call : llvm::reverse(calls)) {
      std::optional<Product> matmul = Product::of(call);
      if (!matmul || !canTile(*matmul)) continue;
      KernelOp epilogue = findEpilogue(*matmul);
      if ((!epilogue || !generate(*matmul, epilogue)) && always) generate(*matmul, {});
    }
  }
};

}  // namespace
}  // namespace bide
