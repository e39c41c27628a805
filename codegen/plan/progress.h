// A line on the terminal that counts the kernels of a long compile, and is wiped afterwards.
#pragma once

#include <cstddef>
#include <mutex>

namespace bide {

class Progress {
 public:
  Progress(size_t kernels, bool isWanted);
  ~Progress();
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;

  /// Any thread may call it.
  void advance();

 private:
  std::mutex mutex_;
  size_t kernels_;
  size_t done_ = 0;
  bool shown_;
};

}  // namespace bide
