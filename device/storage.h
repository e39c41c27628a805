// A storage of the `bide` device holds a storage of the backing device, which lives exactly as long.
#pragma once

#include <c10/core/Storage.h>

namespace bide::device {

const c10::Storage& backingOf(const c10::Storage& storage);
c10::Storage standInFor(c10::Storage backing);
/// For after an op, which may have resized the backing storage.
void followBacking(const c10::Storage& storage);
void resize(const c10::Storage& storage, size_t bytes);

}  // namespace bide::device
