#include "tracer/support/settings.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>

#include <filesystem>

namespace bide {
namespace {

std::string variable(const char* name) { return c10::utils::get_env(name).value_or(""); }

bool isSet(const char* name) {
  std::string value = absl::AsciiStrToLower(absl::StripAsciiWhitespace(variable(name)));
  return !std::set<std::string>{"", "0", "false", "no", "off"}.contains(value);
}

Policy policyIn(const char* name) {
  std::string value = variable(name);
  if (value == "always") return Policy::Always;
  if (value == "never") return Policy::Never;
  TORCH_CHECK_VALUE(value.empty() || value == "auto", name, " must be 'auto', 'always' or 'never', not '", value, "'");
  return Policy::Auto;
}

/// An op may be written as add, aten::add, aten.add or add.Tensor.
std::set<std::string> fallbacks() {
  std::set<std::string> names;
  for (absl::string_view word : absl::StrSplit(variable("BIDE_FALLBACK"), ',')) {
    word = absl::StripPrefix(absl::StripPrefix(absl::StripAsciiWhitespace(word), "aten::"), "aten.");
    std::string name(absl::StripSuffix(word, ".default"));
    if (name.empty()) continue;
    auto matches = [&](const c10::OperatorName& op) {
      return op.name == "aten::" + name || c10::toString(op) == "aten::" + name;
    };
    TORCH_CHECK_VALUE(std::ranges::any_of(c10::Dispatcher::singleton().getAllOpNames(), matches),
                      "BIDE_FALLBACK names '", name, "', which is not an ATen op");
    names.insert(name);
  }
  return names;
}

std::string absolute(const std::string& path) { return path.empty() ? path : std::filesystem::absolute(path).string(); }

std::string cacheFolder() {
  for (auto [name, below] : {std::pair("BIDE_CACHE_DIR", ""), {"XDG_CACHE_HOME", "/bide"}, {"HOME", "/.cache/bide"}}) {
    if (std::string folder = variable(name); !folder.empty()) return absolute(folder + below);
  }
  return "";
}

}  // namespace

std::optional<Settings> settingsFromEnvironment(c10::DeviceType device, std::optional<Policy> policy) {
  if (isSet("BIDE_DISABLE")) return std::nullopt;
  return Settings{.device = device,
                  .policy = policy ? *policy : policyIn("BIDE_COMPILE"),
                  .skipsPython = policyIn("BIDE_SKIP_PYTHON"),
                  .generatesMatmuls = policyIn("BIDE_GENERATE_MATMULS"),
                  .allowsWgmma = !isSet("BIDE_NO_WGMMA"),
                  .guard = isSet("BIDE_GUARD"),
                  .cudaGraphs = !isSet("BIDE_NO_CUDA_GRAPHS"),
                  .simulateGpu = device == c10::kCPU && isSet("BIDE_SIMULATE_GPU"),
                  .fallbacks = fallbacks(),
                  .dumpFolder = absolute(variable("BIDE_DUMP")),
                  .cacheFolder = cacheFolder()};
}

}  // namespace bide
