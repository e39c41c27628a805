#include "runtime/base/global_op_state.h"

#include <ATen/Context.h>
#include <c10/core/GradMode.h>

#include <array>

#include "runtime/base/private_access.h"

namespace bide {

BIDE_EXPOSE_MEMBER(resetsFlag, at::NoTF32Guard, changed);

namespace {

using at::Float32Backend;
using at::Float32Op;

constexpr unsigned kBitsPerSetting = 4;
constexpr uint64_t kSettingMask = (1U << kBitsPerSetting) - 1;

struct Setting {
  uint64_t (*get)();
  void (*set)(uint64_t);
};

template <auto Get, auto Set>
constexpr Setting flag() {
  return {[] { return uint64_t{(at::globalContext().*Get)()}; }, [](uint64_t on) { (at::globalContext().*Set)(on); }};
}

template <auto Get, auto Set>
constexpr Setting reduction() {
  return {[] { return static_cast<uint64_t>((at::globalContext().*Get)()); },
          [](uint64_t level) { (at::globalContext().*Set)(level == 0, level <= 1); }};
}

template <Float32Backend Backend, Float32Op Op>
constexpr Setting precision() {
  return {[] { return static_cast<uint64_t>(at::globalContext().float32Precision(Backend, Op)); },
          [](uint64_t value) {
            // Inheriting is the usual state, so it is the one to return to where it gives the same result.
            auto wanted = static_cast<at::Float32Precision>(value);
            at::Context& context = at::globalContext();
            context.setFloat32Precision(Backend, Op, at::Float32Precision::NONE);
            if (context.float32Precision(Backend, Op) != wanted) context.setFloat32Precision(Backend, Op, wanted);
          }};
}

constexpr size_t kCommonSettings = 3;
constexpr std::array kSettings{
    Setting{
        [] { return static_cast<uint64_t>(c10::get_default_dtype_as_scalartype()); },
        [](uint64_t dtype) { c10::set_default_dtype(c10::scalarTypeToTypeMeta(static_cast<c10::ScalarType>(dtype))); }},
    Setting{[] { return uint64_t{c10::GradMode::is_enabled()}; }, [](uint64_t on) { c10::GradMode::set_enabled(on); }},
    Setting{[] {
              at::Context& context = at::globalContext();
              return context.deterministicAlgorithms() ? 1 + uint64_t{context.deterministicAlgorithmsWarnOnly()} : 0;
            },
            [](uint64_t level) { at::globalContext().setDeterministicAlgorithms(level != 0, level == 2); }},
    flag<&at::Context::userEnabledCuDNN, &at::Context::setUserEnabledCuDNN>(),
    flag<&at::Context::benchmarkCuDNN, &at::Context::setBenchmarkCuDNN>(),
    flag<&at::Context::deterministicCuDNN, &at::Context::setDeterministicCuDNN>(),
    flag<&at::Context::userEnabledMkldnn, &at::Context::setUserEnabledMkldnn>(),
    flag<&at::Context::allowFP16AccumulationCuBLAS, &at::Context::setAllowFP16AccumulationCuBLAS>(),
    reduction<&at::Context::allowFP16ReductionCuBLAS, &at::Context::setAllowFP16ReductionCuBLAS>(),
    reduction<&at::Context::allowBF16ReductionCuBLAS, &at::Context::setAllowBF16ReductionCuBLAS>(),
    precision<Float32Backend::CUDA, Float32Op::MATMUL>(),
    precision<Float32Backend::CUDA, Float32Op::CONV>(),
    precision<Float32Backend::MKLDNN, Float32Op::MATMUL>(),
    precision<Float32Backend::MKLDNN, Float32Op::CONV>(),
    Setting{[] { return uint64_t{at::NoTF32Guard::should_disable_tf32()}; },
            [](uint64_t on) {
              // The flag has no setter. A guard sets it, and at its end clears it or not.
              at::NoTF32Guard guard;
              resetsFlag(guard) = on == 0;
            }},
    precision<Float32Backend::CUDA, Float32Op::RNN>(),
};
static_assert(kSettings.size() * kBitsPerSetting <= 64 && static_cast<uint64_t>(c10::kBFloat16) <= kSettingMask);

/// Indices into `kSettings`.
constexpr size_t kDeterminism = 2;
constexpr size_t kCudnn = 3;
constexpr std::array<size_t, 3> kMatmulAccumulation{7, 8, 9};
constexpr size_t kMatmulPrecision = 10;
constexpr size_t kConvolutionPrecision = 11;
constexpr size_t kNoTf32 = 14;

thread_local bool isBesidePython = false;

uint64_t settingOf(uint64_t bits, size_t index) { return (bits >> (index * kBitsPerSetting)) & kSettingMask; }

void change(uint64_t from, uint64_t to) {
  for (const Setting* setting = kSettings.data(); from != to;
       from >>= kBitsPerSetting, to >>= kBitsPerSetting, ++setting) {
    if (((from ^ to) & kSettingMask) != 0) setting->set(to & kSettingMask);
  }
}

}  // namespace

GlobalOpState GlobalOpState::capture(bool withLibraries) {
  GlobalOpState globalState;
  globalState.withLibraries_ = withLibraries;
  for (size_t i = 0; i < (withLibraries ? kSettings.size() : kCommonSettings); ++i) {
    globalState.bits_ |= kSettings[i].get() << (i * kBitsPerSetting);
  }
  return globalState;
}

c10::ScalarType GlobalOpState::defaultDtype() const { return static_cast<c10::ScalarType>(bits_ & kSettingMask); }

bool GlobalOpState::isDeterministic() const { return settingOf(bits_, kDeterminism) != 0; }

bool GlobalOpState::accumulatesMatmulsAsUsual() const {
  return std::ranges::all_of(kMatmulAccumulation, [&](size_t setting) { return settingOf(bits_, setting) == 0; }) &&
         settingOf(bits_, kMatmulPrecision) <= static_cast<uint64_t>(at::Float32Precision::TF32);
}

bool GlobalOpState::allowsTf32Matmuls() const {
  return settingOf(bits_, kMatmulPrecision) == static_cast<uint64_t>(at::Float32Precision::TF32) &&
         settingOf(bits_, kNoTf32) == 0;
}

bool GlobalOpState::convolvesOnTensorCores(c10::ScalarType dtype) const {
  bool allowsTf32 = settingOf(bits_, kConvolutionPrecision) == static_cast<uint64_t>(at::Float32Precision::TF32);
  return settingOf(bits_, kCudnn) != 0 &&
         (dtype == c10::kHalf || dtype == c10::kBFloat16 || (dtype == c10::kFloat && allowsTf32));
}

bool GlobalOpState::agreesWith(const GlobalOpState& other) const {
  // Grad mode, and the guard against TF32.
  constexpr uint64_t kPerThread = (kSettingMask << kBitsPerSetting) | (kSettingMask << (kNoTf32 * kBitsPerSetting));
  uint64_t covered = withLibraries_ ? ~uint64_t{0} : (uint64_t{1} << (kCommonSettings * kBitsPerSetting)) - 1;
  return ((bits_ ^ other.bits_) & covered & ~kPerThread) == 0;
}

BesidePython::BesidePython(bool holds) { isBesidePython = holds; }

BesidePython::~BesidePython() { isBesidePython = false; }

GlobalOpStateGuard::GlobalOpStateGuard(const GlobalOpState& wanted) : wanted_(wanted) {
  GlobalOpState before = GlobalOpState::capture(wanted.withLibraries_);
  if (!wanted.agreesWith(before) && isBesidePython) throw SettingsChanged();
  before_ = before.bits_;
  change(before_, wanted_.bits_);
}

GlobalOpStateGuard::~GlobalOpStateGuard() { change(wanted_.bits_, before_); }

void GlobalOpStateGuard::confirm() const {
  if (isBesidePython && !wanted_.agreesWith(GlobalOpState::capture(wanted_.withLibraries_))) throw SettingsChanged();
}

}  // namespace bide
