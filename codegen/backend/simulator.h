// Runs GPU kernels on the host, for tests. Each thread is a fiber, which runs until it must wait at a barrier or for
// its warp. Warps take turns in an order that changes from block to block, so that a missing barrier shows.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>
#include <utility>

#include "codegen/interface.h"
#include "llvm/ADT/STLFunctionalExtras.h"

namespace bide::simulator {

inline constexpr std::string_view kThread = "bide_simulated_thread";
inline constexpr std::string_view kBlock = "bide_simulated_block";
inline constexpr std::string_view kBatch = "bide_simulated_batch";
inline constexpr std::string_view kBarrier = "bide_simulated_barrier";
inline constexpr std::string_view kShuffle = "bide_simulated_shuffle";
inline constexpr std::string_view kWordOfThread = "bide_simulated_word_of_thread";
inline constexpr std::string_view kShared = "bide_simulated_shared";

using EntryPoints = std::span<const std::pair<std::string_view, void*>>;
/// The functions that simulated kernels call, by name.
EntryPoints entryPoints();

// The rest is for the instructions that are simulated in other files.

int32_t thread();
/// The block's dynamic shared memory. The low 18 bits of an address in it are its offset.
char* sharedMemory();
const compiler::Kernel& runningKernel();
const int64_t* runningWords();

using Offer = std::array<int64_t, 6>;
/// What each thread of the warp has offered. It holds until the next exchange.
std::span<const Offer> exchange(const Offer& offer);
void waitUntil(llvm::function_ref<bool()> condition);

}  // namespace bide::simulator
