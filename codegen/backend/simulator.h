// Runs GPU kernels on the host, for tests. Each thread is a fiber, which runs until it must wait at a barrier or a
// shuffle. Warps take turns in an order that changes from block to block, so that a missing barrier shows.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <utility>

namespace bide::simulator {

inline constexpr std::string_view kThread = "bide_simulated_thread";
inline constexpr std::string_view kBlock = "bide_simulated_block";
inline constexpr std::string_view kBatch = "bide_simulated_batch";
inline constexpr std::string_view kBarrier = "bide_simulated_barrier";
inline constexpr std::string_view kShuffle = "bide_simulated_shuffle";

/// The functions that simulated kernels call, by name.
std::span<const std::pair<std::string_view, void*>> entryPoints();

}  // namespace bide::simulator
