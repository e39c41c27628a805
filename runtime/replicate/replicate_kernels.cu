// Spreads values over bins of columns, and sums them back. The sums are made in a fixed order.
#define CUB_WRAPPED_NAMESPACE bide_cub
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cub/warp/warp_reduce.cuh>

#include "runtime/replicate/replicate_kernels.h"

namespace bide::replicate {
namespace {

constexpr unsigned kAllLanes = ~0U;
constexpr int kVectorsPerLane = kPieceBytes / kVectorBytes / kWarpSize;
/// One lane takes a bin of up to this many columns, and the whole warp a longer one.
constexpr int kLongestForLane = 64;
constexpr int kLoadsInFlight = 16;
constexpr int kMinBlocks = 6;
constexpr int kRoundsAhead = 4;
/// After this many rounds of empty bins, a search is quicker.
constexpr int kMaxIdleRounds = 8;

template <typename T>
struct alignas(kVectorBytes) Vector {
  static constexpr int kLength = kVectorBytes / sizeof(T);
  T items[kLength];
};

__device__ int lane() { return static_cast<int>(threadIdx.x % kWarpSize); }

/// For every lane.
template <typename Sum>
__device__ Sum warpSum(Sum value) {
  using Reduce = bide_cub::cub::WarpReduce<Sum>;
  __shared__ typename Reduce::TempStorage scratch[kWarpsPerBlock];
  return __shfl_sync(kAllLanes, Reduce(scratch[threadIdx.x / kWarpSize]).Sum(value), 0);
}

/// A warp's share of a row. Its pieces are aligned in memory, so the first may start before the row does.
template <typename T>
struct Run {
  static constexpr int kPiece = kPieceBytes / sizeof(T);

  __device__ explicit Run(const Arguments& all) : all(all) {
    auto warp = static_cast<int>((blockIdx.x * kWarpsPerBlock) + (threadIdx.x / kWarpSize));
    row = warp / all.runsPerRow;
    number = warp - (row * all.runsPerRow);
    narrow = static_cast<T*>(all.narrow) + (int64_t{row} * all.binCount);
    wide = static_cast<T*>(all.wide) + (int64_t{row} * all.columns);
    shift = static_cast<int>(reinterpret_cast<uintptr_t>(wide) % kVectorBytes / sizeof(T));
    firstPiece = (number * all.runLength) - shift;
    begin = max(firstPiece, 0);
    end = min(firstPiece + all.runLength, all.columns);
  }

  /// The columns past the last bin are in one more. Wrong bins give wrong values, but no wrong address.
  __device__ int endOf(int bin) const {
    return bin < all.binCount ? min(max(__ldg(all.bins + bin), 0), all.columns) : all.columns;
  }
  __device__ int startOf(int bin) const { return bin == 0 ? 0 : endOf(bin - 1); }
  __device__ int runOf(int column) const { return (column + shift) / all.runLength; }

  /// The first bin from `low` on that ends after the column. Each round, the lanes try 32 places.
  __device__ int find(int column, int low) const {
    for (int high = all.binCount; low < high;) {
      int step = (high - low + kWarpSize - 1) / kWarpSize;
      int tried = low + ((lane() + 1) * step) - 1;
      int before = __popc(__ballot_sync(kAllLanes, tried < high && endOf(tried) <= column));
      low += before * step;
      high = min(high, low + step - 1);
    }
    return low;
  }

  __device__ int columnOf(int piece, int vector) const {
    return piece + (((vector * kWarpSize) + lane()) * Vector<T>::kLength);
  }

  /// Where bins are short, each round would otherwise wait for memory.
  __device__ void prefetch(int bin) const {
    int ahead = bin + (kRoundsAhead * kWarpSize) + lane();
    if (ahead >= all.binCount) return;
    asm volatile("prefetch.global.L1 [%0];" ::"l"(all.bins + ahead));
    if (all.scratch == nullptr) asm volatile("prefetch.global.L1 [%0];" ::"l"(narrow + ahead));
  }

  /// Gives each lane a bin and its part of the piece, 32 bins at a time. Returns the bin that is still open afterwards.
  template <typename Visit>
  __device__ int visitBins(int piece, int bin, Visit visit) const {
    int low = max(piece, begin);
    int high = min(piece + kPiece, end);
    for (int idleRounds = 0; bin <= all.binCount;) {
      int own = bin + lane();
      int start = startOf(own);
      int stop = endOf(own);
      bool closes = stop <= high && own < all.binCount;
      int from = min(max(start, low), high) - piece;
      int to = max(min(stop, high), low) - piece;
      unsigned open = __ballot_sync(kAllLanes, !closes);
      bool isIdle = open == 0 && __all_sync(kAllLanes, start == stop);
      if (!isIdle) visit(own, start, stop, from, max(to - from, 0), closes);
      if (open != 0) return bin + __ffs(static_cast<int>(open)) - 1;
      bin += kWarpSize;
      prefetch(bin);
      idleRounds = isIdle ? idleRounds + 1 : 0;
      if (idleRounds >= kMaxIdleRounds) bin = find(stop, bin);
    }
    return bin;
  }

  const Arguments& all;
  int row;
  int number;
  T* narrow;
  T* wide;
  int shift;
  int firstPiece;
  int begin;
  int end;
};

/// Each lane starts elsewhere in its bin, so that bins of equal length do not meet in one bank of shared memory.
template <typename Visit>
__device__ void forEachPlace(int from, int length, Visit visit) {
  if (length > kLongestForLane || length == 0) return;
  for (int i = 0, place = lane() % length; i < length; ++i, place = place + 1 == length ? 0 : place + 1)
    visit(from + place);
}

/// Calls `visit(lane, from, length)` in the whole warp, for each lane that has a long bin.
template <typename Visit>
__device__ void forEachLongBin(int from, int length, Visit visit) {
  for (unsigned left = __ballot_sync(kAllLanes, length > kLongestForLane); left != 0; left &= left - 1) {
    int owner = __ffs(static_cast<int>(left)) - 1;
    visit(owner, __shfl_sync(kAllLanes, from, owner), __shfl_sync(kAllLanes, length, owner));
  }
}

/// Shares a long bin among the lanes: its whole vectors, and the items at its two ends.
template <typename T, typename VisitVector, typename VisitItem>
__device__ void shareOut(int from, int length, VisitVector visitVector, VisitItem visitItem) {
  constexpr int kLength = Vector<T>::kLength;
  int firstWhole = (from + kLength - 1) / kLength;
  int endWhole = (from + length) / kLength;
#pragma unroll 1
  for (int i = firstWhole + lane(); i < endWhole; i += kWarpSize) visitVector(i);
  int place = lane() < kLength ? from + lane() : (endWhole * kLength) + lane() - kLength;
  if (place < (lane() < kLength ? firstWhole * kLength : from + length)) visitItem(place);
}

template <typename T>
__device__ Vector<T>* staging() {
  __shared__ uint4 pieces[kWarpsPerBlock][kPieceBytes / kVectorBytes];
  return reinterpret_cast<Vector<T>*>(pieces[threadIdx.x / kWarpSize]);
}

template <typename T>
__device__ void copyVector(Vector<T>* to, const Vector<T>* from) {
  *reinterpret_cast<uint4*>(to) = *reinterpret_cast<const uint4*>(from);
}

template <typename T>
__device__ Vector<T> filledWith(T value) {
  Vector<T> vector;
  for (T& item : vector.items) item = value;
  return vector;
}

template <typename Sum, typename T>
__device__ Sum sumOf(const Vector<T>& vector) {
  Sum total = 0;
  for (T item : vector.items) total += static_cast<Sum>(item);
  return total;
}

/// Adds the items before `border` to one sum, and the rest to another.
template <typename T, typename Sum>
__device__ void addApart(const Vector<T>& vector, int border, Sum& before, Sum& after) {
  bool isCut = border > 0 && border < Vector<T>::kLength;
  Sum whole = isCut ? 0 : sumOf<Sum>(vector);
  before += border > 0 ? whole : 0;
  after += border > 0 ? 0 : whole;
  if (!isCut) return;
#pragma unroll
  for (int i = 0; i < Vector<T>::kLength; ++i) {
    auto item = static_cast<Sum>(vector.items[i]);
    before += i < border ? item : 0;
    after += i < border ? 0 : item;
  }
}

template <typename T>
__device__ void spread(const Arguments& all) {
  Run<T> run(all);
  if (run.row >= all.rows || run.begin >= run.end) return;
  T* staged = staging<T>()->items;
  auto valueOf = [&](int bin) { return bin < all.binCount ? __ldg(run.narrow + bin) : T(0); };
  int bin = run.find(run.begin, 0);
  for (int piece = run.firstPiece; piece < run.end; piece += run.kPiece) {
    bool isWhole = piece >= run.begin && piece + run.kPiece <= run.end;
    if (isWhole && run.endOf(bin) >= piece + run.kPiece) {
      Vector<T> same = filledWith(valueOf(bin));
      for (int i = 0; i < kVectorsPerLane; ++i)
        copyVector(reinterpret_cast<Vector<T>*>(run.wide + run.columnOf(piece, i)), &same);
      bin += run.endOf(bin) == piece + run.kPiece ? 1 : 0;
      continue;
    }
    __syncwarp();
    bin = run.visitBins(piece, bin, [&](int own, int, int, int from, int length, bool) {
      T value = length != 0 ? valueOf(own) : T(0);
      forEachPlace(from, length, [&](int place) { staged[place] = value; });
      forEachLongBin(from, length, [&](int owner, int first, int count) {
        auto shared = static_cast<T>(__shfl_sync(kAllLanes, unsigned{value}, owner));
        Vector<T> same = filledWith(shared);
        shareOut<T>(
            first, count, [&](int i) { copyVector(staging<T>() + i, &same); },
            [&](int place) { staged[place] = shared; });
      });
    });
    __syncwarp();
    for (int i = 0; isWhole && i < kVectorsPerLane; ++i)
      copyVector(reinterpret_cast<Vector<T>*>(run.wide + run.columnOf(piece, i)),
                 staging<T>() + (i * kWarpSize) + lane());
    for (int column = max(piece, run.begin) + lane(); !isWhole && column < min(piece + run.kPiece, run.end);
         column += kWarpSize)
      run.wide[column] = staged[column - piece];
  }
}

/// A bin that lies across several runs is finished by the one that comes last, from the partial sums of them all.
template <typename T, typename Sum>
__device__ void share(const Run<T>& run, int bin, Sum part) {
  int first = run.runOf(run.startOf(bin));
  int last = run.runOf(run.endOf(bin) - 1);
  if (first >= last) return;
  int runs = run.all.rows * run.all.runsPerRow;
  uint32_t* counts = run.all.scratch + (run.row * run.all.runsPerRow);
  auto* ofBinsBegun = reinterpret_cast<Sum*>(counts + runs);
  Sum* ofBinsContinued = ofBinsBegun + runs;
  uint32_t before = 0;
  if (lane() == 0) {
    (run.number == first ? ofBinsBegun : ofBinsContinued)[run.number] = part;
    __threadfence();
    before = atomicAdd(counts + first, 1U);
  }
  if (__shfl_sync(kAllLanes, before, 0) != last - first) return;
  __threadfence();
  Sum total = lane() == 0 ? __ldcg(ofBinsBegun + first) : 0;
  for (int round = first + 1 + lane(); round <= last; round += kLoadsInFlight * kWarpSize) {
    Sum parts[kLoadsInFlight];
    for (int i = 0; i < kLoadsInFlight; ++i) parts[i] = __ldcg(ofBinsContinued + min(round + (i * kWarpSize), last));
    for (int i = 0; i < kLoadsInFlight; ++i) total += round + (i * kWarpSize) <= last ? parts[i] : 0;
  }
  total = warpSum(total);
  if (lane() == 0) run.narrow[bin] = static_cast<T>(total);
}

template <typename T, typename Sum>
__device__ void sum(const Arguments& all) {
  Run<T> run(all);
  if (run.row >= all.rows) return;
  Vector<T> held[kVectorsPerLane];
  // A vector that is partly outside the row lies in the same page as the rest.
  auto load = [&](int piece) {
    for (int i = 0; i < kVectorsPerLane; ++i) {
      int column = run.columnOf(piece, i);
      if (column < run.end)
        *reinterpret_cast<uint4*>(held + i) = __ldg(reinterpret_cast<const uint4*>(run.wide + column));
    }
  };
  if (run.begin < run.end) load(run.firstPiece);
  for (int bin = (run.number * kWarpSize) + lane(); bin < all.binCount; bin += all.runsPerRow * kWarpSize) {
    if (run.startOf(bin) >= run.endOf(bin)) run.narrow[bin] = static_cast<T>(Sum{0});
  }
  if (run.begin >= run.end) return;

  const T* staged = staging<T>()->items;
  const int firstBin = run.find(run.begin, 0);
  int bin = firstBin;
  // This lane's parts of the bin that is open, and of the first one if that began in an earlier run.
  Sum open = 0;
  Sum inherited = 0;
  auto close = [&](int own, int start, int stop, Sum total) {
    if (start < run.begin) {
      inherited += total;
    } else if (start < stop) {
      run.narrow[own] = static_cast<T>(total);
    }
  };
  for (int piece = run.firstPiece; piece < run.end && bin < all.binCount; piece += run.kPiece) {
    int border = run.endOf(bin);
    bool isInside = piece >= run.begin && border > piece + run.kPiece;
    bool hasOneBorder =
        !isInside && piece >= run.begin && bin + 1 < all.binCount && run.endOf(bin + 1) > piece + run.kPiece;
    Sum next = 0;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kVectorsPerLane; ++i) {
      if (isInside) {
        open += sumOf<Sum>(held[i]);
      } else if (hasOneBorder) {
        addApart(held[i], border - run.columnOf(piece, i), open, next);
      } else {
        copyVector(staging<T>() + (i * kWarpSize) + lane(), held + i);
      }
    }
    load(piece + run.kPiece);
    if (isInside) continue;
    if (hasOneBorder) {
      Sum total = warpSum(open);
      if (lane() == 0) close(bin, run.startOf(bin), border, total);
      open = next;
      ++bin;
      continue;
    }
    __syncwarp();
    Sum carried = warpSum(open);
    open = 0;
    int continued = bin;
    bin = run.visitBins(piece, bin, [&](int own, int start, int stop, int from, int length, bool closes) {
      Sum total = own == continued ? carried : 0;
      if (own >= all.binCount) length = 0;
      forEachPlace(from, length, [&](int place) { total += static_cast<Sum>(staged[place]); });
      forEachLongBin(from, length, [&](int owner, int first, int count) {
        Sum part = 0;
        auto addVector = [&](int i) {
          Vector<T> vector;
          copyVector(&vector, staging<T>() + i);
          part += sumOf<Sum>(vector);
        };
        shareOut<T>(first, count, addVector, [&](int place) { part += static_cast<Sum>(staged[place]); });
        part = warpSum(part);
        if (lane() == owner) total += part;
      });
      if (closes) {
        close(own, start, stop, total);
      } else {
        open = total;
      }
    });
  }
  if (bin != firstBin && run.startOf(firstBin) < run.begin) share(run, firstBin, warpSum(inherited));
  if (bin < all.binCount && run.startOf(bin) < run.end) share(run, bin, warpSum(open));
}

}  // namespace

#define BIDE_KERNEL(name, ...)                                                                                    \
  extern "C" __global__ __launch_bounds__(kWarpsPerBlock* kWarpSize, kMinBlocks) void name(const Arguments all) { \
    __VA_ARGS__(all);                                                                                             \
  }
BIDE_KERNEL(bide_replicate_2, spread<uint16_t>)
BIDE_KERNEL(bide_replicate_4, spread<uint32_t>)
BIDE_KERNEL(bide_replicate_backward_Half, sum<__half, float>)
BIDE_KERNEL(bide_replicate_backward_BFloat16, sum<__nv_bfloat16, float>)
BIDE_KERNEL(bide_replicate_backward_Float, sum<float, float>)
BIDE_KERNEL(bide_replicate_backward_Short, sum<uint16_t, uint32_t>)
BIDE_KERNEL(bide_replicate_backward_Int, sum<uint32_t, uint32_t>)

}  // namespace bide::replicate
