#include "codegen/gpu_schedule.h"

using namespace mlir;

namespace bide {
namespace {

constexpr int64_t kBlockThreads = 256;
constexpr int64_t kMostThreads = 1024;
constexpr int64_t kAccessBytes = 16;
constexpr int64_t kMostLanes = 8;
/// The longest row, in elements, whose values stay in registers.
constexpr int64_t kLongestHeldRow = 16384;
/// Bodies beyond this have work enough to hide latency without unrolling.
constexpr size_t kLightBody = 96;

int64_t powerOfTwoAbove(int64_t value) { return static_cast<int64_t>(llvm::PowerOf2Ceil(std::max<int64_t>(value, 1))); }
bool isLight(const KernelAnalysis& analysis) { return analysis.kernel.getBody()->getOperations().size() <= kLightBody; }

}  // namespace

GpuSchedule::GpuSchedule(const KernelAnalysis& analysis, const compiler::Target& target) {
  chooseLanes(analysis);
  groups = Ranges().ceilDiv(analysis.columns + (shifted ? lanes - 1 : 0), lanes);
  if (!analysis.stages.empty()) {
    scheduleRows(analysis, target);
  } else if (!analysis.columnReductions.empty()) {
    scheduleColumns(analysis);
  } else {
    scheduleLoop(analysis, target);
  }
  if (!analysis.columnReductions.empty()) blocks = Ranges().ceilDiv(analysis.rows, analysis.chunk) * columnTiles;
}

void GpuSchedule::chooseLanes(const KernelAnalysis& analysis) {
  int64_t alongRow = 0;
  int64_t alongColumn = 0;
  for (Operation* access : analysis.accesses) {
    BufferType buffer = bufferOf(access).getType();
    int64_t bytes = bytesPerElement(buffer.getElementType());
    if (KernelAnalysis::stepOf(access, 1) == 1) {
      alongRow += bytes * buffer.getSize().estimate();
      lanes = std::max(lanes, std::min(kMostLanes, kAccessBytes / bytes));
    } else if (KernelAnalysis::stepOf(access, 0) == 1) {
      alongColumn += bytes * buffer.getSize().estimate();
    }
  }
  rowsAdjacent = !analysis.stages.empty() && analysis.columnReductions.empty() && alongColumn > alongRow;
  // Atomic additions are one word each, and coalesce only if neighbouring threads make them.
  if (rowsAdjacent || llvm::any_of(analysis.stores, [](StoreOp store) { return store.getAccumulate(); })) lanes = 1;
  lanes = std::min(lanes, powerOfTwoAbove(analysis.columns.estimate()));
  if (analysis.rows == 1 || analysis.columns.exactDiv(lanes)) return;
  shifted = analysis.columnReductions.empty() && analysis.columns.estimate() >= kWarpSize * lanes;
  while (!shifted && !analysis.columns.exactDiv(lanes)) lanes /= 2;
}

void GpuSchedule::scheduleLoop(const KernelAnalysis& analysis, const compiler::Target& target) {
  threadsPerRow = kBlockThreads;
  int64_t waves = (analysis.rows * groups).estimate() / (int64_t{target.processors} * target.threadsPerProcessor);
  // Going down the rows, a thread reuses what depends on the column alone.
  int64_t sharedLoads =
      llvm::count_if(analysis.accesses, [](Operation* access) { return KernelAnalysis::stepOf(access, 0) == 0; });
  if (analysis.rows != 1 && isLight(analysis) && waves >= 2 && sharedLoads > 0)
    unroll = sharedLoads > 2 && waves >= 4 ? 4 : 2;
  blocks = Ranges().ceilDiv(Ranges().ceilDiv(analysis.rows, unroll) * groups, kBlockThreads);
}

void GpuSchedule::scheduleRows(const KernelAnalysis& analysis, const compiler::Target& target) {
  int64_t count = groups.estimate();
  int64_t rows = analysis.rows.estimate();
  if (rowsAdjacent) {
    rowsPerBlock = std::min(rows * count < (1 << 20) && count >= 128 ? int64_t{8} : kWarpSize, powerOfTwoAbove(rows));
    bool plenty = rows >= int64_t{target.processors} * target.threadsPerProcessor;
    threadsPerRow =
        std::clamp(powerOfTwoAbove(count / (plenty ? 32 : 4)), kWarpSize / rowsPerBlock, kMostThreads / rowsPerBlock);
  } else {
    // Sixteen elements a thread keep its loads in flight and still leave room for many blocks.
    int64_t perThread = rows < target.processors || !analysis.columnReductions.empty() ? 8 : 16;
    threadsPerRow = std::min(kMostThreads, powerOfTwoAbove(llvm::divideCeilSigned(count * lanes, perThread)));
    threadsPerRow = std::max(threadsPerRow, std::min(kWarpSize, powerOfTwoAbove(count)));
    // Whole warps are enough, and leave fewer threads idle than a power of two.
    if (threadsPerRow > kWarpSize) {
      int64_t rounds = llvm::divideCeilSigned(count, threadsPerRow);
      threadsPerRow = static_cast<int64_t>(llvm::alignTo(llvm::divideCeilSigned(count, rounds), kWarpSize));
    }
    int64_t wanted = analysis.columnReductions.empty() ? kBlockThreads / 2 : kBlockThreads * 2;
    rowsPerBlock = static_cast<int64_t>(llvm::bit_floor<uint64_t>(std::max<int64_t>(1, wanted / threadsPerRow)));
  }
  int64_t rounds = llvm::divideCeilSigned(count, threadsPerRow);
  bool held = !analysis.columnReductions.empty() || rounds * lanes * kMostThreads <= kLongestHeldRow;
  if (groups.isConstant() && held) heldGroups = rounds;
  if (heldGroups == 0) unroll = isLight(analysis) ? 4 : 2;
  blocks = Ranges().ceilDiv(analysis.rows, rowsPerBlock);
}

void GpuSchedule::scheduleColumns(const KernelAnalysis& analysis) {
  threadsPerRow = std::min(kWarpSize, powerOfTwoAbove(groups.estimate()));
  rowsPerBlock = kBlockThreads / threadsPerRow;
  columnTiles = Ranges().ceilDiv(groups, threadsPerRow);
  heldGroups = 1;
  unroll =
      std::clamp<int64_t>(analysis.chunk / rowsPerBlock, 1, isLight(analysis) && analysis.accesses.size() <= 4 ? 4 : 2);
}

}  // namespace bide
