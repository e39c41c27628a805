// Raises a late error before Python empties a file, which may be the last good checkpoint.
#pragma once

namespace bide::python {

/// False if an exception has been set.
bool guardOverwrites();

}  // namespace bide::python
