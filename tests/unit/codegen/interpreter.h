// Executes a Plan on the host, with memory that shows stray accesses.
#pragma once

#include <functional>

#include "codegen/interface.h"

namespace bide::test {

using namespace compiler;

int64_t bytesOf(DType dtype);
/// The nearest value that the dtype holds.
double roundTo(DType dtype, double value);

/// An allocation that starts out as NaNs and ends at an unreadable page.
class Memory {
 public:
  Memory(int64_t bytes, const Target& target);
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;
  /// Fails the test if the bytes around the allocation have changed.
  ~Memory();

  char* data() const { return data_; }
  int64_t bytes() const { return bytes_; }

 private:
  int64_t bytes_;
  int64_t usable_;
  char* mapping_;
  char* data_;
};

struct Interpreter {
  /// The elements of a view of a slot, in row-major order.
  std::vector<double> read(const View& view) const;
  void write(const View& view, const std::vector<double>& values);
  void run(const Plan& plan, const Target& target);

  std::vector<std::unique_ptr<Memory>> slots;
  std::vector<int64_t> scalars;
  std::vector<int64_t> symbols;
  /// Stands in for eager kernels.
  std::function<void(const Plan::Call&)> call;
  /// The nodes whose index checks have failed.
  std::vector<int> failedNodes;

 private:
  std::vector<char*> addresses(const View& view) const;
  void launch(const Plan::Launch& launch, const Target& target, char* errorFlags);
};

}  // namespace bide::test
