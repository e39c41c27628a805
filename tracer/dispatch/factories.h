// Casts, copies and constants are an `empty` and then a write. With the allocation put off, they fuse away.
#pragma once

namespace bide {

/// Makes `empty` and `empty_strided` put off their allocations inside a scope.
void registerFactories();

}  // namespace bide
