#include "codegen/backend/simulated_tensor_cores.h"

#include <bit>
#include <cmath>
#include <cstring>
#include <deque>
#include <numeric>

#include "llvm/ADT/APFloat.h"
#include "llvm/Support/ErrorHandling.h"

namespace bide::simulator {
namespace {

constexpr int64_t kCopyBytes = 16;
constexpr int64_t kTermBytes = 32;
constexpr int64_t kBoxRowBytes = 128;
constexpr int64_t kMaxThreads = 1024;
constexpr uint32_t kTf32Bits = 0xFFFFE000;

char* pointer(int64_t word) { return std::bit_cast<char*>(word); }
float toFloat(int64_t word) { return std::bit_cast<float>(static_cast<uint32_t>(word)); }
int64_t toWord(float number) { return std::bit_cast<uint32_t>(number); }
int64_t quad() { return thread() % 32 / 4; }
int64_t inQuad() { return thread() % 4; }
int64_t bytesOf(MmaType type) { return type == MmaType::Tf32 ? 4 : 2; }

template <typename T>
T read(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof(T));
  return value;
}

float readNumber(const void* address, MmaType type) {
  if (type == MmaType::Tf32) return toFloat(read<uint32_t>(address) & kTf32Bits);
  if (type == MmaType::BFloat16) return toFloat(int64_t{read<uint16_t>(address)} << 16);
  // A cast from _Float16 would need a newer libgcc than the wheel may.
  static const std::vector<float> kHalves = [] {
    std::vector<float> all;
    for (uint64_t bits = 0; bits <= UINT16_MAX; ++bits)
      all.push_back(llvm::APFloat(llvm::APFloat::IEEEhalf(), llvm::APInt(16, bits)).convertToFloat());
    return all;
  }();
  return kHalves[read<uint16_t>(address)];
}

void requireAligned(int64_t address, int64_t bytes) {
  if (address % bytes != 0) llvm::report_fatal_error("simulator: an address is misaligned");
}

struct Copy {
  char* to;
  const char* from;
  int64_t bytes;
};

/// The groups of this thread's copies that have not landed. The last is still open.
std::deque<std::vector<Copy>>& pendingCopies() {
  static std::vector<std::deque<std::vector<Copy>>> groups(kMaxThreads, {{}});
  return groups[thread()];
}

/// The bytes are spoilt at once and land as late as they may, so that a wait too few shows on either side.
void copyAsync(int64_t* words) {
  for (int64_t address : {words[0], words[1]}) requireAligned(address, kCopyBytes);
  std::memset(pointer(words[0]), -1, kCopyBytes);
  pendingCopies().back().push_back({pointer(words[0]), pointer(words[1]), words[2]});
}

void commitCopies(int64_t* /*words*/) { pendingCopies().emplace_back(); }

void awaitCopies(int64_t* words) {
  for (auto& groups = pendingCopies(); std::ssize(groups) - 1 > words[0]; groups.pop_front()) {
    for (const Copy& copy : groups.front()) {
      std::memset(copy.to, 0, kCopyBytes);
      std::memcpy(copy.to, copy.from, copy.bytes);
    }
  }
}

/// Whether to transpose, and the address of a row.
void loadMatrices(int64_t* words) {
  bool transposes = words[0] != 0;
  requireAligned(words[1], kCopyBytes);
  std::span<const Offer> rows = exchange({words[1]});
  for (int64_t matrix = 0; matrix < 4; ++matrix) {
    auto element = [&](int64_t row, int64_t column) -> int64_t {
      if (transposes) std::swap(row, column);
      return read<uint16_t>(pointer(rows[(8 * matrix) + row][0]) + (2 * column));
    };
    words[matrix] = element(quad(), 2 * inQuad()) | element(quad(), (2 * inQuad()) + 1) << 16;
  }
}

void transposeMatrix(int64_t* words) {
  std::span<const Offer> pairs = exchange({words[0]});
  auto element = [&](int64_t row) { return pairs[(4 * row) + (quad() / 2)][0] >> (quad() % 2 * 16) & 0xFFFF; };
  words[0] = element(2 * inQuad()) | element((2 * inQuad()) + 1) << 16;
}

/// The type, four words of A, two of B and four sums.
void mma(int64_t* words) {
  auto type = static_cast<MmaType>(words[0]);
  std::span<const Offer> threads = exchange({words[1], words[2], words[3], words[4], words[5], words[6]});
  for (int64_t number = 0; number < 4; ++number) {
    float sum = toFloat(words[7 + number]);
    int64_t column = (2 * inQuad()) + (number % 2);
    for (int64_t byte = 0; byte < kTermBytes; byte += bytesOf(type)) {
      auto term = [&](int64_t row, int64_t word) {
        return readNumber(reinterpret_cast<const char*>(&threads[(4 * row) + (byte / 4 % 4)].at(word)) + (byte % 4),
                          type);
      };
      sum += term(quad(), (number / 2) + (byte / 16 * 2)) * term(column, 4 + (byte / 16));
    }
    words[number] = toWord(sum);
  }
}

struct Mbarrier {
  void completeIfDue() {
    if (pending < 0) llvm::report_fatal_error("simulator: too many threads arrive at an mbarrier");
    if (pending != 0 || bytes != 0) return;
    pending = arrivals;
    isOdd = !isOdd;
  }

  int16_t arrivals;
  int16_t pending;
  int32_t bytes : 24;
  bool isOdd : 1;
};
static_assert(sizeof(Mbarrier) == 8);

Mbarrier& barrierAt(int64_t word) { return *std::bit_cast<Mbarrier*>(word); }

void initializeBarrier(int64_t* words) {
  auto arrivals = static_cast<int16_t>(words[1]);
  barrierAt(words[0]) = {.arrivals = arrivals, .pending = arrivals, .bytes = 0, .isOdd = false};
}

void arrive(int64_t* words) {
  --barrierAt(words[0]).pending;
  barrierAt(words[0]).completeIfDue();
}

void expectBytes(int64_t* words) {
  barrierAt(words[0]).bytes += static_cast<int32_t>(words[1]);
  arrive(words);
}

void awaitPhase(int64_t* words) {
  waitUntil([&] { return barrierAt(words[0]).isOdd != (words[1] != 0); });
  words[0] = 1;
}

char* swizzled(int64_t offset) { return sharedMemory() + (offset ^ (offset / kBoxRowBytes % 8 * kCopyBytes)); }

/// The destination, the offset of a descriptor, three coordinates and the mbarrier.
void copyTensor(int64_t* words) {
  const compiler::TensorMap& map = runningKernel().tensorMaps.at(words[1] / 128);
  int64_t size = kBoxRowBytes / map.box[0];
  int64_t start = runningWords()[map.word] + map.offsetBytes;
  for (int64_t bytes : {start, map.strideBytes[0], map.strideBytes[1]}) requireAligned(bytes, kCopyBytes);
  requireAligned(words[0], 8 * kBoxRowBytes);
  for (int64_t row = 0; row < map.box[1]; ++row) {
    for (int64_t column = 0; column < map.box[0]; ++column) {
      std::array index{words[2] + column, words[3] + row, words[4]};
      uint32_t bits = 0;
      if (std::ranges::equal(index, map.sizes, std::less()))
        std::memcpy(
            &bits,
            pointer(start + (index[0] * size) + (index[1] * map.strideBytes[0]) + (index[2] * map.strideBytes[1])),
            size);
      if (size == 4 && std::isfinite(toFloat(bits))) bits = (bits + (~kTf32Bits / 2) + 1) & kTf32Bits;
      std::memcpy(swizzled(pointer(words[0]) - sharedMemory() + (row * kBoxRowBytes) + (column * size)), &bits, size);
    }
  }
  barrierAt(words[5]).bytes -= static_cast<int32_t>(map.box[1] * kBoxRowBytes);
  barrierAt(words[5]).completeIfDue();
}

/// The 32 bytes of terms in one row of the matrix that a descriptor names.
std::array<float, 16> readTerms(int64_t descriptor, bool transposed, MmaType type, int64_t row) {
  auto field = [&](int shift) { return (descriptor >> shift & 0x3FFF) * 16; };
  std::array<float, 16> terms{};
  for (int64_t term = 0; term < kTermBytes / bytesOf(type); ++term) {
    auto [down, across] = transposed ? std::pair(term, row) : std::pair(row, term);
    int64_t byte = across * bytesOf(type);
    int64_t offset = (down / 8 * field(32)) + (down % 8 * kBoxRowBytes) + (byte / kBoxRowBytes * field(16));
    terms.at(term) = readNumber(swizzled(field(0) + offset + (byte % kBoxRowBytes)), type);
  }
  return terms;
}

/// The type, whether each factor is transposed, the number of sums, the sums, and the two descriptors.
void warpgroupMma(int64_t* words) {
  auto [type, transposesA, transposesB, count] = read<std::array<int64_t, 4>>(words);
  auto [a, b] = read<std::array<int64_t, 2>>(words + 4 + count);
  int64_t row = (thread() / 32 % 4 * 16) + quad();
  std::array rows{readTerms(a, transposesA != 0, static_cast<MmaType>(type), row),
                  readTerms(a, transposesA != 0, static_cast<MmaType>(type), row + 8)};
  std::memmove(words, words + 4, count * sizeof(int64_t));
  for (int64_t pair = 0; pair < count / 2; ++pair) {
    std::array column =
        readTerms(b, transposesB != 0, static_cast<MmaType>(type), (pair / 2 * 8) + (2 * inQuad()) + (pair % 2));
    for (int64_t half = 0; half < 2; ++half) {
      int64_t& sum = words[(pair / 2 * 4) + (2 * half) + (pair % 2)];
      sum = toWord(std::inner_product(column.begin(), column.end(), rows.at(half).begin(), toFloat(sum)));
    }
  }
  // The instruction is the whole warp's, so no thread may free the stage before the others have read it.
  exchange({});
}

}  // namespace

EntryPoints tensorCoreEntryPoints() {
  auto entry = [](std::string_view name, void (*function)(int64_t*)) {
    return std::pair(name, reinterpret_cast<void*>(function));
  };
  static const std::array kEntryPoints{entry(kCopyAsync, copyAsync),
                                       entry(kCommitCopies, commitCopies),
                                       entry(kAwaitCopies, awaitCopies),
                                       entry(kLoadMatrices, loadMatrices),
                                       entry(kTransposeMatrix, transposeMatrix),
                                       entry(kMma, mma),
                                       entry(kInitializeBarrier, initializeBarrier),
                                       entry(kArrive, arrive),
                                       entry(kExpectBytes, expectBytes),
                                       entry(kAwaitPhase, awaitPhase),
                                       entry(kCopyTensor, copyTensor),
                                       entry(kWarpgroupMma, warpgroupMma)};
  return kEntryPoints;
}

}  // namespace bide::simulator
