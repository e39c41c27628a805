#include "codegen/emitters/gpu/gpu_block.h"

#include "mlir/Dialect/LLVMIR/NVVMDialect.h"

using namespace mlir;

namespace bide {
namespace {

/// A kernel may declare 48 KiB of shared memory. The rest is for the two arrays that reductions take turns in.
constexpr int64_t kMaxOwnArrayBytes = 16 << 10;

}  // namespace

GpuBlock::GpuBlock(const GpuSchedule& schedule, VectorBuilder& lanes, Expr block, Expr thread, ModuleOp module,
                   StringRef kernelName)
    : block(std::move(block)),
      thread(thread),
      schedule_(schedule),
      lanes_(lanes),
      builder_(lanes_.builder()),
      memory_(lanes_, /*gpu=*/true),
      module_(module),
      kernelName_(kernelName) {
  int64_t inner = schedule.rowsAdjacent ? schedule.rowsPerBlock : schedule.threadsPerRow;
  rowInBlock = lanes_.ranges().div(thread, inner);
  threadInRow = lanes_.ranges().mod(thread, inner);
  if (schedule.rowsAdjacent) std::swap(rowInBlock, threadInRow);
}

void GpuBlock::barrier() { NVVM::Barrier0Op::create(builder_); }

Value GpuBlock::sharedMemory(int64_t bytes) { return LLVM::AddressOfOp::create(builder_, declareShared(bytes)); }

LLVM::GlobalOp GpuBlock::declareShared(int64_t bytes) {
  auto outer = ImplicitLocOpBuilder::atBlockBegin(builder_.getLoc(), module_.getBody());
  return LLVM::GlobalOp::create(outer, LLVM::LLVMArrayType::get(builder_.getI8Type(), bytes), /*isConstant=*/false,
                                LLVM::Linkage::Internal, kernelName_ + "_shared" + std::to_string(sharedArrays_++),
                                Attribute(), /*alignment=*/16, kSharedMemory);
}

VectorBuilder::Carried GpuBlock::reduceRow(ArrayRef<ReduceKind> kinds, ValueRange values, bool again) {
  int64_t spacing = schedule_.rowsAdjacent ? schedule_.rowsPerBlock : 1;
  int64_t inWarp = std::min(schedule_.threadsPerRow, kWarpSize / spacing);
  int64_t warps = schedule_.threadsPerRow / inWarp;
  VectorBuilder::Carried results;
  for (auto [kind, value] : llvm::zip(kinds, values))
    results.push_back(butterfly(lanes_, kind, value, spacing, spacing * inWarp));
  if (warps == 1) return results;

  int64_t slots = warps * schedule_.rowsPerBlock;
  int64_t bytes = 0;
  for (Value result : results) bytes += slots * bytesPerElement(result.getType());
  if (ownArrayBytes_ + bytes <= kMaxOwnArrayBytes) {
    ownArrayBytes_ += bytes;
    if (again) barrier();
    auto ownArray = [&](Type type) { return sharedMemory(slots * bytesPerElement(type)); };
    combineWarps(kinds, results, ownArray);
    return results;
  }
  if (!rowScratch_) rowScratch_ = declareShared(slots * static_cast<int64_t>(sizeof(double)));
  for (auto [kind, result] : llvm::zip(kinds, results)) {
    barrier();
    combineWarps(kind, result, [&](Type) -> Value { return LLVM::AddressOfOp::create(builder_, rowScratch_); });
  }
  return results;
}

void GpuBlock::combineWarps(ArrayRef<ReduceKind> kinds, MutableArrayRef<Value> results,
                            function_ref<Value(Type)> arrayFor) {
  int64_t spacing = schedule_.rowsAdjacent ? schedule_.rowsPerBlock : 1;
  int64_t inWarp = std::min(schedule_.threadsPerRow, kWarpSize / spacing);
  int64_t warps = schedule_.threadsPerRow / inWarp;
  const Ranges& ranges = lanes_.ranges();
  Expr place = ranges.mod(threadInRow, inWarp);
  Value leader = lanes_.inRange(place, 1);
  auto slot = [&](Value shared, Value value, const Expr& warp, Value mask) {
    return Access{
        .base = shared, .type = value.getType(), .address = warp * schedule_.rowsPerBlock + rowInBlock, .mask = mask};
  };
  SmallVector<Value> arrays;
  for (Value result : results) {
    arrays.push_back(arrayFor(result.getType()));
    memory_.store(slot(arrays.back(), result, ranges.div(threadInRow, inWarp), leader), result);
  }
  barrier();
  // The row's threads in each warp share out the warps' results, and combine them as before.
  int64_t readers = std::min(inWarp, static_cast<int64_t>(llvm::PowerOf2Ceil(warps)));
  for (auto [kind, shared, result] : llvm::zip(kinds, arrays, results)) {
    Value identity = arith::ConstantOp::create(builder_, identityOf(kind, result.getType()));
    Value total;
    for (int64_t first = 0; first < warps; first += readers) {
      Expr warp = ranges.mod(place, readers) + first;
      Value exists = lanes_.inRange(warp, warps);
      Value part = lanes_.select(exists, memory_.load(slot(shared, result, warp, exists)), identity);
      total = total ? combine(builder_, kind, total, part) : part;
    }
    result = butterfly(lanes_, kind, total, spacing, spacing * readers);
  }
}

Value GpuBlock::reduceColumn(ReduceKind kind, Value value) {
  if (schedule_.rowsPerBlock == 1) return value;
  Type type = getElementTypeOrSelf(value);
  if (columnScratch_) {
    barrier();
  } else {
    columnScratch_ = sharedMemory(schedule_.threads() * lanes_.count() * static_cast<int64_t>(sizeof(double)));
  }
  auto slot = [&](const Expr& row, Value mask) {
    Expr address = (row * schedule_.threadsPerRow + threadInRow) * lanes_.count() + lanes_.lane();
    return Access{.base = columnScratch_, .type = type, .address = address, .mask = mask};
  };
  // A tree with few, wide levels: each level's survivors read their partners.
  constexpr int64_t kFanIn = 8;
  for (int64_t rows = schedule_.rowsPerBlock; rows > 1;) {
    int64_t survivors = std::max<int64_t>(1, rows / kFanIn);
    memory_.store(slot(rowInBlock, lanes_.inRange(rowInBlock - survivors, rows - survivors)), value);
    barrier();
    // A loop of one trip or none, so that the other threads leave shared memory alone.
    Value trips = lanes_.toIndex(lanes_.inRange(rowInBlock, survivors));
    value = lanes_.loop(lanes_.index(0), trips, value, [&](Value, ValueRange own) {
      Value total = own[0];
      for (int64_t partner = survivors; partner < rows; partner += survivors) {
        total = combine(builder_, kind, total,
                        memory_.load(slot(lanes_.ranges().mod(rowInBlock, survivors) + partner, {})));
      }
      return VectorBuilder::Carried{total};
    })[0];
    rows = survivors;
  }
  return value;
}

}  // namespace bide
