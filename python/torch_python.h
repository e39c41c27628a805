// The little that Bide uses of PyTorch's own Python bindings. Their headers need more than the stable ABI.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/function.h>

#include <exception>

#include "python/frontend.h"

// NOLINTBEGIN(readability-identifier-naming)
PyObject* THPVariable_Wrap(const at::TensorBase& tensor);

namespace torch {
void translate_exception_to_python(const std::exception_ptr& exception);
}

namespace torch::autograd {
PyObject* functionToPyObject(const decltype(Edge::function)& node);
}
// NOLINTEND(readability-identifier-naming)

namespace bide::python {

/// For an instance of `torch.Tensor`, in which the tensor follows the object's header.
inline const at::Tensor& tensorIn(PyObject* object) { return *reinterpret_cast<const at::Tensor*>(object + 1); }

}  // namespace bide::python
