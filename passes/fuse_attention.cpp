#include <deque>

#include "llvm/ADT/EquivalenceClasses.h"
#include "passes/inliner.h"
#include "passes/passes.h"
#include "passes/short_math.h"
#include "passes/tensor_core_cost.h"

using namespace mlir;

namespace bide {
#define GEN_PASS_DEF_FUSEATTENTION
#include "passes/passes.h.inc"

namespace {

/// A warp holds this many terms, or columns of a projection, in registers.
constexpr int64_t kMaxWidth = 128;
constexpr int64_t kMinSide = 32;
constexpr size_t kMaxOperations = 256;
constexpr size_t kMaxOfEachKind = 2;
constexpr size_t kMaxSinks = 16;
/// Scores of this size are what limits a batch, so they are worth a little time.
constexpr int64_t kLargeBytes = int64_t{256} << 20;
constexpr double kTimeForMemory = 1.25;

bool isNarrow(int64_t width) { return width <= kMaxWidth && width % 8 == 0; }

bool makesScores(const Product& product) {
  return !product.bias && bytesPerElement(product.dtype()) == 2 && isNarrow(product.terms()) &&
         std::min(product.rows(), product.columns()) >= std::max(kMinSide, product.terms() + 1);
}

/// Where values of the scores' size come to an end.
struct Sink {
  enum class Kind : uint8_t { Reduction, Projection, TransposedProjection, Store };
  Kind kind;
  /// The reduction, the call or the pack that it replaces.
  Operation* op;
  Value value;
  /// Of `value`, if it were stored as the scores are.
  Exprs strides;
  Matrices factor{};
  /// The call's result is the transpose of the projection's.
  bool transposesResult = false;
};

/// Products of one shape, and all that is computed from them element by element.
struct Cluster {
  SmallVector<Product, 2> products;
  SmallVector<Sink> sinks;
  /// The uses that need a value in memory, and have not asked for that by a pack.
  SmallVector<OpOperand*> escapes;
  int64_t storedBytes = 0;
  bool isSound = true;
};

std::optional<Sink> asProjection(const Product& scores, PackOp pack, Operation* user) {
  std::optional<Product> product = Product::of(user);
  if (!product || product->bias || product->lhs.flat == product->rhs.flat || product->dtype() != scores.dtype())
    return std::nullopt;
  bool isSecond = product->rhs.flat == pack;
  Matrices weights = isSecond ? product->rhs.transposed() : product->lhs;
  Matrices factor = isSecond ? product->lhs.transposed() : product->rhs;
  bool isTransposed = !weights.isDense();
  if (isTransposed) weights = weights.transposed();
  if (!weights.isDense() || !isNarrow(factor.layout.size(2)) ||
      weights.layout.getSizes() != ExprRange{scores.batch(), scores.rows(), scores.columns()})
    return std::nullopt;
  return Sink{.kind = isTransposed ? Sink::Kind::TransposedProjection : Sink::Kind::Projection,
              .op = user,
              .value = pack.getValue(),
              .strides = Exprs(pack.getStrides()),
              .factor = factor,
              .transposesResult = isSecond};
}

void addSinks(Cluster& cluster, OpOperand& use) {
  const Product& scores = cluster.products[0];
  Operation* op = use.getOwner();
  Exprs sizes = sizesOf(use.get());
  if (auto reduce = dyn_cast<ReduceOp>(op);
      reduce && reduce.getDims() == ArrayRef<int64_t>(std::ssize(sizes) - 1) && sizes.back() == scores.columns()) {
    cluster.sinks.push_back({Sink::Kind::Reduction, op, use.get(), contiguousStrides(sizes)});
  } else if (auto pack = dyn_cast<PackOp>(op)) {
    auto projections =
        llvm::map_to_vector(op->getUsers(), [&](Operation* user) { return asProjection(scores, pack, user); });
    cluster.storedBytes += bytesOf(pack);
    if (!llvm::all_of(projections, [](const auto& sink) { return sink.has_value(); }))
      projections = {Sink{Sink::Kind::Store, op, use.get(), Exprs(pack.getStrides())}};
    for (const std::optional<Sink>& sink : projections) cluster.sinks.push_back(sink.value());
  } else {
    cluster.escapes.push_back(&use);
  }
}

SmallVector<Cluster, 0> findClusters(Block& block) {
  llvm::EquivalenceClasses<Operation*> together;
  DenseMap<Value, Operation*> origins;
  SmallVector<Product> products;
  SmallVector<OpOperand*> ends;
  for (Operation& op : block) {
    bool isRecipe = isElementwise(&op) || isa<ReindexOp, OverlayOp>(op);
    for (OpOperand& use : op.getOpOperands()) {
      Operation* origin = origins.lookup(use.get());
      if (origin == nullptr) continue;
      if (isRecipe && numelOf(op.getResult(0)) == numelOf(use.get())) {
        together.unionSets(origins.try_emplace(op.getResult(0), origin).first->second, origin);
      } else {
        ends.push_back(&use);
      }
    }
    if (std::optional<Product> product = Product::of(&op); product && makesScores(*product)) {
      products.push_back(*product);
      together.insert(origins[product->result] = &op);
    }
  }
  llvm::MapVector<Operation*, Cluster> clusters;
  for (const Product& product : products) {
    Cluster& cluster = clusters[together.getLeaderValue(product.call)];
    cluster.products.push_back(product);
    cluster.isSound &= product.space() == cluster.products[0].space() && product.rows() == cluster.products[0].rows() &&
                       product.dtype() == cluster.products[0].dtype();
  }
  for (OpOperand* use : ends) addSinks(clusters[together.getLeaderValue(origins.at(use->get()))], *use);
  // A call's result can be replaced only once, so a product of scores does not make scores itself.
  for (auto& [leader, cluster] : clusters) {
    for (const Sink& sink : cluster.sinks)
      cluster.isSound &= !isa<CallOp>(sink.op) || !origins.contains(sink.op->getResult(0));
  }
  return llvm::to_vector<0>(llvm::make_second_range(clusters));
}

Value reindex(ImplicitLocOpBuilder& builder, Value source, ExprRange sizes, ExprRange index) {
  return builder.createOrFold<ReindexOp>(tensorType(sizes, getElementTypeOrSelf(source)), source, index, ValueRange());
}

PackOp packDensely(ImplicitLocOpBuilder& builder, Value value) {
  return PackOp::create(builder, tensorType(numelOf(value), getElementTypeOrSelf(value)), value,
                        contiguousStrides(sizesOf(value)));
}

Value unpack(ImplicitLocOpBuilder& builder, Value flat, ExprRange sizes) {
  return reindex(builder, flat, sizes,
                 Ranges(sizes).substitute(dot(identityIndex(sizes.size()), contiguousStrides(sizes)),
                                          identityIndex(sizes.size())));
}

ImplicitLocOpBuilder builderAfter(Value value) {
  ImplicitLocOpBuilder builder(value.getLoc(), value.getContext());
  builder.setInsertionPointAfterValue(value);
  return builder;
}

/// The recipes and packs between `from` and `to` that wait for `from`, in order; nothing if any other op does.
std::optional<SmallVector<Operation*>> followers(Operation* from, Operation* to) {
  llvm::SetVector<Operation*> found;
  found.insert(from);
  for (Operation* op = from->getNextNode(); op != to->getNextNode(); op = op->getNextNode()) {
    if (llvm::none_of(op->getOperands(), [&](Value operand) { return found.contains(operand.getDefiningOp()); }))
      continue;
    if (op->hasTrait<InMemory>() && !isa<PackOp>(op)) return std::nullopt;
    found.insert(op);
  }
  return SmallVector<Operation*>(found.getArrayRef().drop_front());
}

/// Whether `sum` adds up exp(x - maximum), where `maximum` is of the same x. One sweep can find both.
bool isSoftmax(const Sink& maximum, const Sink& sum) {
  auto reduces = [](const Sink& sink, ReduceKind kind) {
    return isa<ReduceOp>(sink.op) && cast<ReduceOp>(sink.op).getKind() == kind;
  };
  auto weights = sum.value.getDefiningOp<math::ExpOp>();
  auto shifted = weights ? weights.getOperand().getDefiningOp<arith::SubFOp>() : arith::SubFOp();
  auto spread = shifted ? shifted.getRhs().getDefiningOp<ReindexOp>() : ReindexOp();
  return spread && reduces(maximum, ReduceKind::Max) && reduces(sum, ReduceKind::Sum) &&
         shifted.getLhs() == maximum.value && spread.getSource().getDefiningOp() == maximum.op &&
         getElementTypeOrSelf(sum.value).isF32();
}

/// Makes a kernel for each sink. Nothing uses them until `commit`, so a cluster that is given up leaves only dead ops.
class Rewriter {
 public:
  explicit Rewriter(Cluster& cluster) : cluster_(cluster), scores_(cluster.products[0]) {}

  bool build() {
    for (OpOperand* use : cluster_.escapes) {
      auto view = use->get().getDefiningOp<ReindexOp>();
      if (isInMemory(view ? view.getSource() : use->get())) return false;
      // It is the narrow value that is worth storing.
      auto widened = use->get().getDefiningOp<arith::ExtFOp>();
      Value value = widened ? widened.getIn() : use->get();
      if (!stored_.contains(value))
        cluster_.sinks.push_back({Sink::Kind::Store, store(value), value, contiguousStrides(sizesOf(value))});
    }
    SmallVector<SmallVector<Sink, 2>, 0> groups;
    for (const Sink& sink : orderedSinks()) {
      auto joins = [&](ArrayRef<Sink> group) {
        bool bothTransposed = sink.kind == Sink::Kind::TransposedProjection && group[0].kind == sink.kind;
        return group.size() == 1 && (isSoftmax(group[0], sink) || (bothTransposed && followers(group[0].op, sink.op)));
      };
      auto* group = llvm::find_if(groups, joins);
      (group != groups.end() ? *group : groups.emplace_back()).push_back(sink);
    }
    return llvm::all_of(groups, [&](ArrayRef<Sink> group) { return addKernel(group); });
  }

  bool pays(const Gpu& gpu) const {
    int64_t positions = product(scores_.space()).estimate();
    double fused = 0;
    for (const Sweep& sweep : sweeps_) fused += sweepTime(sweep.kernel, gpu);
    // Each product is stored, and read by a kernel that stores what the sinks need. A later one reads the first again.
    auto bytes = static_cast<double>(cluster_.storedBytes +
                                     (bytesOf(scores_.result) * ((2 * std::ssize(cluster_.products)) - 1)));
    double apart = kernelTime(positions, {.bytes = bytes / static_cast<double>(positions)}, gpu);
    for (const Product& product : cluster_.products) apart += libraryTime(product, gpu);
    for (const Sink& sink : cluster_.sinks) {
      if (std::optional<Product> projection = Product::of(sink.op)) apart += libraryTime(*projection, gpu);
    }
    return isClearlyFaster(fused, apart * (bytesOf(scores_.result) >= kLargeBytes ? kTimeForMemory : 1));
  }

  void commit() {
    for (OpOperand* use : cluster_.escapes) {
      ImplicitLocOpBuilder builder(use->get().getLoc(), use->getOwner());
      auto widened = use->get().getDefiningOp<arith::ExtFOp>();
      Value value = unpack(builder, stored_.at(widened ? widened.getIn() : use->get()), sizesOf(use->get()));
      use->set(widened ? arith::ExtFOp::create(builder, widened.getType(), value) : value);
    }
    for (Sweep& sweep : sweeps_) {
      if (sweep.sinks.size() > 1 && sweep.sinks[0].kind == Sink::Kind::TransposedProjection) {
        SmallVector<Operation*> moved = followers(sweep.sinks[0].op, sweep.sinks[1].op).value();
        for (Operation* op : moved) op->moveBefore(sweep.sinks[1].op);
      }
      for (auto [sink, result] : llvm::zip(sweep.sinks, sweep.kernel.getOutputs())) replace(sink, result);
    }
  }

 private:
  struct Sweep {
    SmallVector<Sink, 2> sinks;
    KernelOp kernel;
  };

  SmallVector<Sink> orderedSinks() const {
    SmallVector<Sink> sinks = cluster_.sinks;
    llvm::sort(sinks, [](const Sink& a, const Sink& b) { return a.op->isBeforeInBlock(b.op); });
    return sinks;
  }

  PackOp store(Value value) {
    auto [known, isNew] = stored_.try_emplace(value);
    ImplicitLocOpBuilder builder = builderAfter(value);
    if (isNew) known->second = packDensely(builder, value);
    return known->second;
  }

  /// What is far smaller than the scores is computed once, and not in each sweep.
  PackOp storeIfSmall(Value value) {
    bool isSmall = 2 * numelOf(value).estimate() <= product(scores_.space()).estimate();
    Operation* op = value.getDefiningOp();
    return isa<ReduceOp>(op) || (isSmall && !isa<ReindexOp, SplatOp, IndexOp>(op)) ? store(value) : PackOp();
  }

  /// The same matrices with aligned rows. A copy that was made for the library is made in that layout instead.
  Matrices aligned(const Matrices& matrices) {
    if (matrices.hasAlignedRows()) return matrices;
    auto [known, isNew] = copies_.try_emplace({matrices.flat, matrices.layout});
    ExprRange sizes = matrices.layout.getSizes();
    if (isNew) {
      // The copy of an argument belongs to a recorded op too, or no step after it could be launched early.
      ImplicitLocOpBuilder builder = isa<BlockArgument>(matrices.flat)
                                         ? ImplicitLocOpBuilder(scores_.call.getLoc(), scores_.call)
                                         : builderAfter(matrices.flat);
      Expr address = matrices.layout.getAddress();
      auto pack = matrices.flat.getDefiningOp<PackOp>();
      Value value = pack ? reindex(builder, pack.getValue(), sizes,
                                   Ranges(sizes).delinearize(address, sizesOf(pack.getValue()), pack.getStrides()))
                         : reindex(builder, matrices.flat, sizes, address);
      known->second = packDensely(builder, value);
    }
    return {known->second,
            ViewType::get(matrices.flat.getContext(), matrices.layout.getDtype(), sizes, contiguousStrides(sizes), 0)};
  }

  /// The element of a sink's value at row d0 and column d1. Where it can be, it is plain that d1 is the last index
  /// alone.
  Exprs indexOf(const Sink& sink, const Ranges& ranges) const {
    Exprs sizes = sizesOf(sink.value);
    if (sizes.back() != scores_.columns() || sink.strides != contiguousStrides(sizes))
      return ranges.delinearize(Expr::dim(0) * scores_.columns() + Expr::dim(1), sizes, sink.strides);
    sizes.pop_back();
    Exprs index = ranges.delinearize(Expr::dim(0), sizes, contiguousStrides(sizes));
    index.push_back(Expr::dim(1));
    return index;
  }

  void addSink(KernelBody& body, Inliner& inliner, const Sink& sink) {
    ImplicitLocOpBuilder& builder = body.builder();
    Expr position = Expr::dim(0) * scores_.columns() + Expr::dim(1);
    Value value = inliner.element(sink.value, indexOf(sink, inliner.ranges()));
    builder.setLoc(sink.op->getLoc());
    Value output = body.output(tensorType(numelOf(sink.op->getResult(0)), value.getType()));
    if (sink.kind == Sink::Kind::Store) {
      StoreOp::create(builder, value, output, ExprRange(position), ValueRange());
    } else if (auto reduce = dyn_cast<ReduceOp>(sink.op)) {
      StoreOp::create(builder, RowReduceOp::create(builder, reduce.getKind(), value), output, ExprRange(Expr::dim(0)),
                      ValueRange(), /*per_row=*/true);
    } else {
      Matrices factor = aligned(sink.factor);
      ProjectOp::create(builder, value, output, body.input(factor.flat), factor.layout,
                        sink.kind == Sink::Kind::TransposedProjection);
    }
  }

  bool addKernel(ArrayRef<Sink> sinks) {
    KernelBody body(sinks.back().op->getLoc(), scores_.space());
    Inliner inliner(body, [&](Value value) { return storeIfSmall(value); });
    for (const Sink& sink : sinks) addSink(body, inliner, sink);
    Block& block = *body.builder().getInsertionBlock();
    bool isOnline = sinks.size() > 1 && sinks[0].kind == Sink::Kind::Reduction;
    if (isOnline) {
      RowReduceOp maximum = *block.getOps<RowReduceOp>().begin();
      for (Operation* load : body.input(store(sinks[0].op->getResult(0))).getUsers()) {
        if (indexExprs(load)[0] != Expr::dim(0)) return false;
        load->replaceAllUsesWith(maximum);
      }
    }
    for (Product product : cluster_.products) {
      for (Operation* user : llvm::to_vector(body.input(product.result).getUsers())) {
        if (!isa<LoadOp>(user) || !product.isReadInPlace(cast<LoadOp>(user))) return false;
        ImplicitLocOpBuilder builder(product.call.getLoc(), user);
        Matrices lhs = aligned(product.lhs);
        Matrices rhs = aligned(product.rhs.transposed()).transposed();
        Value first = body.input(lhs.flat);
        user->replaceAllUsesWith(ContractOp::create(builder, product.dtype(), first, lhs.layout, body.input(rhs.flat),
                                                    rhs.layout, Value(), uint64_t{0}));
      }
    }
    size_t contractions = llvm::range_size(block.getOps<ContractOp>());
    if (contractions == 0 || contractions > kMaxOfEachKind || block.getOperations().size() > kMaxOperations)
      return false;
    // The emitter knows a softmax by its exponential.
    if (!isOnline) shortenMath(block);
    OpBuilder outer(isOnline ? sinks.front().op : sinks.back().op);
    sweeps_.push_back({.sinks = {sinks.begin(), sinks.end()}, .kernel = body.finish(outer, 0)});
    return true;
  }

  static void replace(const Sink& sink, Value output) {
    ImplicitLocOpBuilder builder = builderAfter(output);
    Value replaced = sink.op->getResult(0);
    if (sink.kind == Sink::Kind::Reduction) output = unpack(builder, output, sizesOf(replaced));
    if (sink.transposesResult) {
      Product product = Product::of(sink.op).value();
      Exprs sizes{product.batch(), product.rows(), product.columns()};
      Exprs strides{sizes[1] * sizes[2], 1, sizes[1]};
      Expr address = dot(Ranges(numelOf(output)).delinearize(Expr::dim(0), sizes, contiguousStrides(sizes)), strides);
      // Most users transpose it back, and need no copy.
      Value transposed = reindex(builder, output, numelOf(output), address);
      replaced.replaceUsesWithIf(transposed, [](OpOperand& use) { return isa<ReindexOp>(use.getOwner()); });
      output = packDensely(builder, transposed);
    }
    replaced.replaceAllUsesWith(output);
  }

  Cluster& cluster_;
  Product scores_;
  DenseMap<Value, PackOp> stored_;
  DenseMap<std::pair<Value, Type>, Value> copies_;
  std::vector<Sweep> sweeps_;
};

/// Scores that are only stored are an epilogue's business.
bool isAttention(const Cluster& cluster) {
  auto has = [&](Sink::Kind kind) {
    return llvm::is_contained(llvm::map_range(cluster.sinks, std::mem_fn(&Sink::kind)), kind);
  };
  bool projects = has(Sink::Kind::Projection) || has(Sink::Kind::TransposedProjection);
  return cluster.isSound && cluster.sinks.size() + cluster.escapes.size() <= kMaxSinks && !cluster.sinks.empty() &&
         (projects || (!has(Sink::Kind::Store) && cluster.escapes.empty()));
}

struct FuseAttention : impl::FuseAttentionBase<FuseAttention> {
  using FuseAttentionBase::FuseAttentionBase;

  void runOnOperation() override {
    if (getOperation().isExternal()) return;
    Gpu gpu{.processors = smCount, .architecture = architecture, .hasWgmma = false};
    Block& block = getOperation().front();
    SmallVector<Cluster, 0> clusters = findClusters(block);
    // All are built before any is committed, since one's factor may be another's result.
    std::deque<Rewriter> chosen;
    for (Cluster& cluster : llvm::make_filter_range(clusters, isAttention)) {
      Rewriter& rewriter = chosen.emplace_back(cluster);
      if (!rewriter.build() || !(always || rewriter.pays(gpu))) chosen.pop_back();
    }
    for (Rewriter& rewriter : chosen) rewriter.commit();
    eraseDeadOps(block);
  }
};

}  // namespace
}  // namespace bide
