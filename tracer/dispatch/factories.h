// Casts, copies and constants are an `empty` and then a write. With the allocation deferred, they fuse away.
#pragma once

namespace bide {

/// Makes `empty` and `empty_strided` defer their allocations inside a scope.
void registerFactories();

}  // namespace bide
