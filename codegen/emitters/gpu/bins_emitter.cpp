// A block adds the values of a few rows to their bins in shared memory, and then stores the bins once.
#include "codegen/emitters/element_emitter.h"
#include "codegen/emitters/gpu/gpu_function.h"
#include "codegen/emitters/gpu/special_emitters.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "passes/kernel_body.h"

using namespace mlir;

namespace bide {
namespace {

constexpr int64_t kThreads = 256;
constexpr int64_t kMaxSharedBytes = 33 << 10;
/// So many 16-bit values down a column fill a sector.
constexpr int64_t kMaxRows = 16;
constexpr int64_t kUnroll = 4;

/// Whether the largest operand lies in memory column by column.
bool readsDownColumns(const KernelAnalysis& analysis) {
  auto sizeOf = [](Operation* access) {
    return isa<LoadOp>(access) ? bufferOf(access).getType().getSize().estimate() : 0;
  };
  const auto* largest = std::ranges::max_element(analysis.accesses, {}, sizeOf);
  return largest != analysis.accesses.end() && isa<LoadOp>(*largest) && KernelAnalysis::stepOf(*largest, 0) == 1;
}

}  // namespace

void emitBins(const KernelAnalysis& analysis, const compiler::Target& target, ModuleOp module,
              compiler::Kernel& kernel) {
  int64_t bins = analysis.kernel->getAttrOfType<IntegerAttr>(kBinsAttr).getInt();
  // This puts the rows on different banks if they add to the same bin, and if they add along a diagonal.
  int64_t pitch = (llvm::divideCeilSigned(bins, kWarpSize) * kWarpSize) + 2;
  bool downColumns = readsDownColumns(analysis);
  int64_t rows = downColumns ? kMaxRows : kThreads / kWarpSize;
  while (rows * pitch * 4 > kMaxSharedBytes) rows /= 2;
  int64_t threadsPerRow = kThreads / rows;
  GpuFunction function(analysis,
                       {.blocks = Ranges().ceilDiv(analysis.rows, rows),
                        .threads = kThreads,
                        .lanes = 1,
                        .sharedBytes = rows * pitch * 4},
                       module, kernel);
  VectorBuilder& lanes = function.lanes();
  ImplicitLocOpBuilder& builder = lanes.builder();
  const Ranges& ranges = lanes.ranges();
  ElementEmitter elements(analysis, lanes, /*gpu=*/true, function.words());
  MemoryAccess& memory = elements.memory();
  StoreOp store = analysis.stores[0];
  Type f32 = builder.getF32Type();
  auto repeat = [&](const Expr& count, function_ref<void(const Expr&)> body) {
    lanes.loop(lanes.index(0), lanes.index(count), {}, [&](Value number, ValueRange) {
      body(lanes.variable(number, count));
      return VectorBuilder::Carried();
    });
  };
  auto forEachBin = [&](function_ref<void(const Expr& row, const Expr& bin, const Access&)> visit) {
    repeat(llvm::divideCeilSigned(bins, threadsPerRow), [&](const Expr& round) {
      Expr row = ranges.div(function.thread, threadsPerRow);
      Expr bin = round * threadsPerRow + ranges.mod(function.thread, threadsPerRow);
      visit(function.block * rows + row, bin,
            {.base = function.shared(0), .type = f32, .address = row * pitch + bin, .mask = lanes.inRange(bin, bins)});
    });
  };

  Value zero = elements.identity(ReduceKind::Sum, f32);
  forEachBin([&](const Expr&, const Expr&, const Access& slot) { memory.store(slot, zero); });
  NVVM::Barrier0Op::create(builder);

  Expr inBlock = downColumns ? ranges.mod(function.thread, rows) : ranges.div(function.thread, threadsPerRow);
  Expr inRow = downColumns ? ranges.div(function.thread, rows) : ranges.mod(function.thread, threadsPerRow);
  auto [ownRow, exists] = clamp(lanes, function.block * rows + inBlock, analysis.rows);
  RowPosition row{.row = ownRow, .active = exists};
  elements.prepareRow(row, 0);
  repeat(Ranges().ceilDiv(analysis.columns, threadsPerRow * kUnroll), [&](const Expr& round) {
    SmallVector<std::pair<Access, Value>> additions;
    for (int64_t step = 0; step < kUnroll; ++step) {
      auto [column, active] = clamp(lanes, (round * kUnroll + step) * threadsPerRow + inRow, analysis.columns);
      Position position{.row = &row, .column = column, .active = active};
      Expr bin = lanes.variable(elements.at(position, store.getIndices()[0]), bins);
      Value value = elements.at(position, store.getValue());
      additions.emplace_back(Access{.base = function.shared(0),
                                    .type = f32,
                                    .address = inBlock * pitch + bin,
                                    .mask = elements.maskOf(position)},
                             value.getType() == f32 ? value : arith::ExtFOp::create(builder, f32, value));
    }
    for (const auto& [slot, value] : additions) memory.accumulate(slot, value, ReduceKind::Sum);
  });
  NVVM::Barrier0Op::create(builder);

  Type dtype = store.getValue().getType();
  forEachBin([&](const Expr& ofAll, const Expr& bin, const Access& slot) {
    Value sum = memory.load(slot);
    memory.store({.base = elements.addressOf(store.getBuffer()),
                  .type = dtype,
                  .address = ofAll * bins + bin,
                  .mask = lanes.both(slot.mask, lanes.inRange(ofAll, analysis.rows))},
                 dtype == f32 ? sum : arith::TruncFOp::create(builder, dtype, sum));
  });
  function.finish(target);
}

}  // namespace bide
