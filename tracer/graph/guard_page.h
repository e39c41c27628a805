// Pending memory shows an address that cannot be read, so that code which goes round PyTorch never sees stale values.
#pragma once

namespace bide {

/// The start of the unreadable range. A fault inside it stops the program with a message.
void* pendingAddress();

}  // namespace bide
