#include "codegen/emitters/gpu/gpu_schedule.h"
#include "codegen/emitters/sliding_window.h"
#include "passes/kernel_body.h"

using namespace mlir;

namespace bide {
namespace {

constexpr int64_t kBlockThreads = 256;
constexpr int64_t kMaxThreads = 1024;
constexpr int64_t kAccessBytes = 16;
constexpr int64_t kSectorBytes = 32;
constexpr int64_t kCacheLineBytes = 128;
constexpr int64_t kMaxEarlyBytes = 192;
constexpr int64_t kLongestRun = 8;
/// With column sums, a row costs barriers in every round, so fewer threads share it.
constexpr int64_t kElementsWithColumnSums = 24;
constexpr int64_t kMaxLanes = 8;
/// The longest row, in elements, whose values stay in registers.
constexpr int64_t kLongestHeldRow = 16384;
/// Bodies beyond this have work enough to hide latency without unrolling.
constexpr size_t kLightBody = 96;

int64_t powerOfTwoAbove(int64_t value) { return static_cast<int64_t>(llvm::PowerOf2Ceil(std::max<int64_t>(value, 1))); }
bool isLight(const KernelAnalysis& analysis) { return analysis.kernel.getBody()->getOperations().size() <= kLightBody; }

}  // namespace

GpuSchedule::GpuSchedule(const KernelAnalysis& analysis, const compiler::Target& target) {
  chooseLanes(analysis, target);
  if (analysis.stages.empty() && transposedRun == 0 && !unalignedStart) fitWindow(analysis);
  groups = Ranges().ceilDiv(analysis.columns + (unalignedStart ? lanes - 1 : 0), lanes);
  if (!analysis.stages.empty()) {
    scheduleRows(analysis, target);
    if (!analysis.columnReductions.empty()) chooseEarlyLoads(analysis);
  } else if (!analysis.columnReductions.empty()) {
    scheduleColumns(analysis);
  } else if (transposedRun != 0) {
    scheduleTiles(analysis);
  } else {
    scheduleLoop(analysis, target);
  }
  if (!analysis.columnReductions.empty()) blocks = Ranges().ceilDiv(analysis.rows, analysis.chunk) * columnTiles;
}

void GpuSchedule::chooseLanes(const KernelAnalysis& analysis, const compiler::Target& target) {
  int64_t alongRow = 0;
  int64_t alongColumn = 0;
  int64_t narrowestAlongColumn = kSectorBytes;
  int64_t heaviest = 0;
  Expr start = 0;
  for (Operation* access : analysis.accesses) {
    BufferType buffer = bufferOf(access).getType();
    int64_t bytes = bytesPerElement(buffer.getElementType());
    int64_t total = bytes * std::min(buffer.getSize().estimate(), (analysis.rows * analysis.columns).estimate());
    if (KernelAnalysis::stepOf(access, 1) == 1) {
      alongRow += total;
      lanes = std::max(lanes, std::min(kMaxLanes, kAccessBytes / bytes));
      // Unaligned stores cost more than unaligned loads, whose sectors stay in the L1 cache.
      int64_t weight = total + (isa<StoreOp>(access) ? total / 2 : 0);
      if (weight <= heaviest || !indexOperands(access).empty() || indexExprs(access)[0].strideOf(1) != 1) continue;
      heaviest = weight;
      start = indexExprs(access)[0] - Expr::dim(1);
    } else if (KernelAnalysis::stepOf(access, 0) == 1) {
      alongColumn += total;
      narrowestAlongColumn = std::min(narrowestAlongColumn, bytes);
    }
  }
  bool sumsColumns = !analysis.columnReductions.empty();
  rowsAdjacent = !analysis.stages.empty() && !sumsColumns && alongColumn > alongRow;
  if (analysis.stages.empty() && !sumsColumns && alongColumn * 8 > alongRow) {
    transposedRun = std::min(kSectorBytes / narrowestAlongColumn, kLongestRun);
  }
  // Atomic additions of one word each coalesce only if neighbouring threads make them.
  auto addsWordByWord = [&](StoreOp store) {
    Type type = store.getValue().getType();
    const Expr& address = store.getAddress()[0];
    bool aligned = address.strideOf(1) == 1 && (address - Expr::dim(1)).exactDiv(lanes) &&
                   analysis.columns.exactDiv(lanes) && start.exactDiv(lanes) &&
                   llvm::none_of(store.getIndices(), [&](Value index) { return analysis.variesByColumn(index); });
    return store.getAccumulate() && !(aligned && target.architecture >= 90 && isa<FloatType>(type) && !type.isF64());
  };
  if (rowsAdjacent || llvm::any_of(analysis.stores, addsWordByWord)) lanes = 1;
  lanes = std::min(lanes, powerOfTwoAbove(analysis.columns.estimate()));
  if (!sumsColumns && analysis.columns.estimate() >= kWarpSize * lanes) {
    if (!start.exactDiv(lanes)) unalignedStart = start;
    return;
  }
  while (analysis.rows != 1 && !analysis.columns.exactDiv(lanes)) lanes /= 2;
}

/// Such a kernel is bound by its instructions. Narrow accesses leave it the registers to hold many of them at once.
void GpuSchedule::fitWindow(const KernelAnalysis& analysis) {
  constexpr int64_t kLargeWindow = 16;
  std::optional<SlidingWindow> window = findSlidingWindow(analysis);
  if (!window) return;
  bool isLoop = analysis.columnReductions.empty();
  int64_t bytes = kAccessBytes / (isLoop && window->size >= kLargeWindow ? 4 : 2);
  lanes = std::clamp<int64_t>(bytes / window->elementBytes, 1, lanes);
  unroll = window->rows;
  residentBlocks = 2;
}

void GpuSchedule::scheduleTiles(const KernelAnalysis& analysis) {
  constexpr int64_t kGroupsAcross = 8;
  threadsPerRow = std::min(kGroupsAcross, powerOfTwoAbove(groups.estimate()));
  // Rows that lie `lanes` apart are shifted alike, so a run takes those, and the block has a run for each shift.
  if (unalignedStart) threadsPerRow = std::min(threadsPerRow, kBlockThreads / (transposedRun * lanes));
  rowsPerBlock = std::min(kBlockThreads / threadsPerRow, powerOfTwoAbove(analysis.rows.estimate()));
  threadsPerRow = kBlockThreads / rowsPerBlock;
  transposedRun = std::min(transposedRun, rowsPerBlock);
  columnTiles = Ranges().ceilDiv(groups, threadsPerRow);
  blocks = Ranges().ceilDiv(analysis.rows, rowsPerBlock) * columnTiles;
}

void GpuSchedule::scheduleLoop(const KernelAnalysis& analysis, const compiler::Target& target) {
  threadsPerRow = kBlockThreads;
  int64_t waves = (analysis.rows * groups).estimate() / (int64_t{target.smCount} * target.threadsPerSm);
  // Going down the rows, a thread reuses what depends on the column alone.
  int64_t sharedLoads =
      llvm::count_if(analysis.accesses, [](Operation* access) { return KernelAnalysis::stepOf(access, 0) == 0; });
  if (residentBlocks == 0 && analysis.rows != 1 && isLight(analysis) && waves >= 2 && sharedLoads > 0)
    unroll = sharedLoads > 2 && waves >= 4 ? 4 : 2;
  blocks = Ranges().ceilDiv(Ranges().ceilDiv(analysis.rows, unroll) * groups, threadsPerRow);
}

void GpuSchedule::scheduleRows(const KernelAnalysis& analysis, const compiler::Target& target) {
  int64_t count = groups.estimate();
  int64_t rows = analysis.rows.estimate();
  if (rowsAdjacent) {
    rowsPerBlock = std::min(rows * count < (1 << 20) && count >= 128 ? int64_t{8} : kWarpSize, powerOfTwoAbove(rows));
    bool plenty = rows >= int64_t{target.smCount} * target.threadsPerSm;
    threadsPerRow =
        std::clamp(powerOfTwoAbove(count / (plenty ? 32 : 4)), kWarpSize / rowsPerBlock, kMaxThreads / rowsPerBlock);
  } else {
    // Sixteen elements a thread keep its loads in flight and still leave room for many blocks.
    bool sumsColumns = !analysis.columnReductions.empty();
    int64_t perThread = rows < target.smCount ? 8 : 16;
    int64_t wanted = llvm::divideCeilSigned(count * lanes, sumsColumns ? kElementsWithColumnSums : perThread);
    threadsPerRow = std::clamp(powerOfTwoAbove(wanted), std::min(kWarpSize, powerOfTwoAbove(count)), kMaxThreads);
    // Whole warps are enough, and leave fewer threads idle than a power of two.
    if (threadsPerRow > kWarpSize) {
      int64_t rounds = llvm::divideCeilSigned(count, threadsPerRow);
      threadsPerRow = static_cast<int64_t>(llvm::alignTo(llvm::divideCeilSigned(count, rounds), kWarpSize));
    }
    // With one access for each thread, small blocks would end faster than the GPU can start them.
    int64_t threads = count <= kWarpSize && !sumsColumns && rows >= kBlockThreads * target.smCount ? kBlockThreads
                                                                                                   : kBlockThreads / 2;
    rowsPerBlock = static_cast<int64_t>(llvm::bit_floor<uint64_t>(std::max<int64_t>(1, threads / threadsPerRow)));
  }
  int64_t rounds = llvm::divideCeilSigned(count, threadsPerRow);
  bool held = !analysis.columnReductions.empty() || rounds * lanes * kMaxThreads <= kLongestHeldRow;
  if (groups.isConstant() && held) heldGroups = rounds;
  if (heldGroups == 0) unroll = isLight(analysis) && lanes < kMaxLanes ? 4 : 2;
  blocks = Ranges().ceilDiv(analysis.rows, rowsPerBlock);
}

void GpuSchedule::chooseEarlyLoads(const KernelAnalysis& analysis) {
  // A larger block has too few registers for each thread.
  int64_t room = threads() <= kMaxThreads / 2 ? kMaxEarlyBytes : 0;
  for (Operation* access : analysis.accesses) {
    auto load = dyn_cast<LoadOp>(access);
    if (!load || load.getMask() || !load.getIndices().empty() || !analysis.variesByRow(load)) continue;
    room -= heldGroups * lanes * bytesPerElement(load.getType());
    if (room >= 0) earlyLoads.push_back(load);
  }
}

void GpuSchedule::scheduleColumns(const KernelAnalysis& analysis) {
  int64_t mostUnrolled = isLight(analysis) && analysis.accesses.size() <= 4 ? 4 : 2;
  if (residentBlocks != 0) mostUnrolled = 1;
  auto unrollFor = [&](int64_t width) {
    return std::clamp<int64_t>(analysis.chunk * width / kBlockThreads, 1, mostUnrolled);
  };
  // Threads past the edges of a chunk compute all the same.
  auto positionsFor = [&](int64_t width) {
    return llvm::alignTo(groups.estimate(), width) *
           llvm::alignTo(analysis.chunk, kBlockThreads / width * unrollFor(width));
  };
  threadsPerRow = std::min(kWarpSize, powerOfTwoAbove(groups.estimate()));
  for (int64_t width = threadsPerRow / 2; width * kAccessBytes >= kCacheLineBytes && lanes > 2; width /= 2) {
    if (positionsFor(width) * 8 < positionsFor(threadsPerRow) * 7) threadsPerRow = width;
  }
  rowsPerBlock = kBlockThreads / threadsPerRow;
  columnTiles = Ranges().ceilDiv(groups, threadsPerRow);
  heldGroups = 1;
  unroll = unrollFor(threadsPerRow);
}

}  // namespace bide
