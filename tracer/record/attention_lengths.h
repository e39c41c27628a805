// The lengths that attention has been called with.
#pragma once

#include <ATen/core/Tensor.h>
#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>

namespace bide {

class AttentionLengths {
 public:
  /// Notes a call, and says whether those with such heads have had more lengths than one model has.
  bool keepChanging(const at::Tensor& query, const at::Tensor& key) {
    auto& lengths = seen_[{query.size(1), key.size(1), query.size(3)}];
    if (lengths.size() > kMaxSteadyLengths) return true;
    lengths.emplace(query.size(2), key.size(2));
    if (lengths.size() <= kMaxSteadyLengths) return false;
    ++changing_;
    return true;
  }
  /// For how many kinds of heads that holds.
  int64_t changing() const { return changing_; }

 private:
  /// An encoder and a decoder have three pairs of lengths between them.
  static constexpr size_t kMaxSteadyLengths = 3;

  /// By the numbers of query heads and key heads, and their width.
  absl::flat_hash_map<std::tuple<int64_t, int64_t, int64_t>, absl::flat_hash_set<std::pair<int64_t, int64_t>>> seen_;
  int64_t changing_ = 0;
};

}  // namespace bide
