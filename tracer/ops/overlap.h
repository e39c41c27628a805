// Whether views share elements. An op whose result could depend on the order of its writes is left to eager.
#pragma once

#include "runtime/base/memory.h"

namespace bide {

bool mayOverlapItself(const Layout& layout);
/// For two views of one storage and dtype.
bool mayOverlap(const Layout& a, int64_t aOffset, const Layout& b, int64_t bOffset);

}  // namespace bide
