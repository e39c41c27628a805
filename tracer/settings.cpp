#include "tracer/settings.h"

#include <filesystem>
#include <sstream>

namespace bide {
namespace {

std::string trimmed(const std::string& text) {
  size_t first = text.find_first_not_of(" \t\r\n");
  return first == std::string::npos ? "" : text.substr(first, text.find_last_not_of(" \t\r\n") + 1 - first);
}

std::string variable(const char* name) { return c10::utils::get_env(name).value_or(""); }

bool isSet(const char* name) {
  std::string value = trimmed(variable(name));
  for (char& c : value) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return !std::set<std::string>{"", "0", "false", "no", "off"}.contains(value);
}

Policy defaultPolicy() {
  std::string value = variable("BIDE_COMPILE");
  if (value == "always") return Policy::Always;
  if (value == "never") return Policy::Never;
  TORCH_CHECK_VALUE(value.empty() || value == "auto", "BIDE_COMPILE must be 'auto', 'always' or 'never', not '", value,
                    "'");
  return Policy::Auto;
}

/// An op may be written as add, aten::add, aten.add or add.Tensor.
std::set<std::string> fallbacks() {
  std::set<std::string> names;
  std::istringstream words(variable("BIDE_FALLBACK"));
  for (std::string word; std::getline(words, word, ',');) {
    std::string name = trimmed(word);
    for (std::string_view prefix : {"aten::", "aten."}) name.erase(0, name.starts_with(prefix) ? prefix.size() : 0);
    if (name.ends_with(".default")) name.erase(name.rfind('.'));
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
                  .policy = policy ? *policy : defaultPolicy(),
                  .guard = isSet("BIDE_GUARD"),
                  .simulateGpu = device == c10::kCPU && isSet("BIDE_SIMULATE_GPU"),
                  .fallbacks = fallbacks(),
                  .dumpFolder = absolute(variable("BIDE_DUMP")),
                  .cacheFolder = cacheFolder()};
}

}  // namespace bide
