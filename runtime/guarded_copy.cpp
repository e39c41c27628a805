#include "runtime/guarded_copy.h"

#include "runtime/base/memory.h"

namespace bide {
namespace {

constexpr int64_t kGuardBytes = 4096;
/// A stray read gets NaN in every floating dtype.
constexpr uint8_t kPattern = 0xff;

}  // namespace

GuardedCopy::GuardedCopy(void* original, int64_t bytes, c10::Device device)
    : original_(tensorOver(original, bytes, device, {c10::kByte, {bytes}, {1}}, 0)),
      whole_(original_.new_full({bytes + (2 * kGuardBytes)}, kPattern)),
      copy_(whole_.narrow(0, kGuardBytes, bytes).copy_(original_)) {}

void GuardedCopy::check(const std::string& kernel) const {
  for (auto [start, where] :
       {std::pair(int64_t{0}, "before the start"), {kGuardBytes + copy_.numel(), "past the end"}}) {
    if (whole_.narrow(0, start, kGuardBytes).eq(kPattern).all().item<bool>()) continue;
    throw Overrun(c10::str("bide: the kernel ", kernel, " wrote ", where, " of a buffer of ", copy_.numel(), " bytes"));
  }
}

}  // namespace bide
