// The instructions that feed and drive tensor cores, as the PTX manual defines them.
//
// Each takes an array of 8-byte words: its constants, then its operands. It leaves its results at the start.
#pragma once

#include "codegen/backend/simulator.h"

namespace bide::simulator {

enum class MmaType : uint8_t { Float16, BFloat16, Tf32 };

inline constexpr std::string_view kCopyAsync = "bide_simulated_cp_async";
inline constexpr std::string_view kCommitCopies = "bide_simulated_cp_async_commit";
inline constexpr std::string_view kAwaitCopies = "bide_simulated_cp_async_wait";
inline constexpr std::string_view kLoadMatrices = "bide_simulated_ldmatrix";
inline constexpr std::string_view kTransposeMatrix = "bide_simulated_movmatrix";
inline constexpr std::string_view kMma = "bide_simulated_mma";
inline constexpr std::string_view kInitializeBarrier = "bide_simulated_mbarrier_init";
inline constexpr std::string_view kArrive = "bide_simulated_mbarrier_arrive";
inline constexpr std::string_view kExpectBytes = "bide_simulated_mbarrier_expect_tx";
inline constexpr std::string_view kAwaitPhase = "bide_simulated_mbarrier_wait";
inline constexpr std::string_view kCopyTensor = "bide_simulated_tma";
inline constexpr std::string_view kWarpgroupMma = "bide_simulated_wgmma";

EntryPoints tensorCoreEntryPoints();

}  // namespace bide::simulator
