// cuDNN builds a kernel for each length of attention, which takes as long as hundreds of calls. Where lengths keep
// changing, a scope has PyTorch choose among its other fused kernels.
#pragma once

namespace bide {

/// For the rest of the process. It changes nothing outside a scope.
void installSdpaChoice();

}  // namespace bide
