// Later releases of PyTorch have no named tensors.
#pragma once

#include <c10/core/DispatchKeySet.h>

namespace bide {

template <typename Key = c10::DispatchKey>
constexpr c10::DispatchKeySet namedKeys() {
  if constexpr (requires { Key::Named; }) return c10::DispatchKeySet(Key::Named);
  return {};
}

}  // namespace bide
