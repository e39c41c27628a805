// Reaches a private member of a PyTorch class. Explicit instantiations are exempt from access checks.
#pragma once

/// Defines `auto& function(Class&)`.
#define BIDE_EXPOSE_MEMBER(function, Class, member)                 \
  auto& function(Class& object);                                    \
  template <auto Member>                                            \
  struct Expose_##function {                                        \
    friend auto& function(Class& object) { return object.*Member; } \
  };                                                                \
  template struct Expose_##function<&Class::member>
