// An entry is a checksum, the launch shape as 8-byte words, and the code.
#include "codegen/disk_cache.h"

#include <dlfcn.h>
#include <gnu/libc-version.h>
#include <sys/stat.h>
#include <unistd.h>

#include <fstream>
#include <sstream>

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/BLAKE3.h"
#include "llvm/Support/CachePruning.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/TargetParser/Host.h"

namespace bide {

using compiler::Kernel;

namespace {

constexpr size_t kDigestBytes = 16;
constexpr uint64_t kMostBytes = uint64_t{1} << 30;
constexpr uint64_t kMostEntries = 50'000;

std::string digestOf(const llvm::Twine& text) {
  return llvm::toHex(llvm::BLAKE3::hash<kDigestBytes>(llvm::arrayRefFromStringRef(text.str())), /*LowerCase=*/true);
}

/// What the code depends on besides the kernel's name: this library, which holds LLVM and libdevice, and the host.
const std::string& environment() {
  static const std::string kDigest = [] {
    Dl_info library{};
    struct stat file{};
    if (dladdr(&kMostBytes, &library) == 0 || stat(library.dli_fname, &file) != 0) return std::string();
    std::vector<std::string> parts{std::to_string(file.st_size), std::to_string(file.st_mtim.tv_sec),
                                   std::to_string(file.st_mtim.tv_nsec), gnu_get_libc_version(),
                                   llvm::sys::getHostCPUName().str()};
    for (const auto& feature : llvm::sys::getHostCPUFeatures()) {
      if (feature.second) parts.push_back(feature.first().str());
    }
    llvm::sort(parts);
    return digestOf(llvm::join(parts, " "));
  }();
  return kDigest;
}

}  // namespace

DiskCache::DiskCache(const compiler::Target& target) {
  if (target.cacheFolder.empty() || environment().empty()) return;
  std::string folder = target.cacheFolder + "/kernels";
  std::ignore = llvm::sys::fs::create_directories(folder, /*IgnoreExisting=*/true, llvm::sys::fs::owner_all);
  struct stat status{};
  if (stat(folder.c_str(), &status) == 0 && status.st_uid == geteuid() && (status.st_mode & (S_IWGRP | S_IWOTH)) == 0) {
    folder_ = folder;
  }
}

// LLVM prunes only the files that have this prefix.
std::string DiskCache::pathOf(const Kernel& kernel) const {
  return folder_ + "/llvmcache-" + digestOf(environment() + kernel.name);
}

std::optional<std::string> DiskCache::read(Kernel& kernel) const {
  if (folder_.empty()) return std::nullopt;
  std::ifstream file(pathOf(kernel), std::ios::binary);
  std::ostringstream contents;
  contents << file.rdbuf();
  std::string entry = contents.str();
  llvm::StringRef rest = llvm::StringRef(entry).substr(2 * kDigestBytes);
  if (!entry.starts_with(digestOf(environment() + kernel.name + rest))) return std::nullopt;
  auto next = [&] {
    int64_t word = 0;
    std::memcpy(&word, rest.data(), sizeof(word));
    rest = rest.drop_front(sizeof(word));
    return word;
  };
  kernel.threadsPerBlock = static_cast<int>(next());
  kernel.grain = next();
  kernel.tasks = next();
  kernel.tasks.program.resize(next());
  for (compiler::Size::Token& token : kernel.tasks.program)
    token = {static_cast<compiler::Size::Token::Kind>(next()), next()};
  return rest.str();
}

void DiskCache::write(const Kernel& kernel, const std::string& code) const {
  if (folder_.empty()) return;
  std::vector<int64_t> words{kernel.threadsPerBlock, kernel.grain, kernel.tasks.constant,
                             std::ssize(kernel.tasks.program)};
  for (const compiler::Size::Token& token : kernel.tasks.program)
    words.insert(words.end(), {static_cast<int64_t>(token.kind), token.value});
  std::string rest = std::string(reinterpret_cast<const char*>(words.data()), words.size() * sizeof(int64_t)) + code;
  std::string path = pathOf(kernel);
  std::string temporary = path + "." + std::to_string(getpid());
  std::ofstream file(temporary, std::ios::binary);
  file << digestOf(environment() + kernel.name + rest) << rest;
  file.close();
  if (!file || std::rename(temporary.c_str(), path.c_str()) != 0) std::ignore = std::remove(temporary.c_str());
}

void DiskCache::prune() const {
  if (folder_.empty()) return;
  llvm::CachePruningPolicy policy;
  policy.Expiration = {};
  policy.MaxSizePercentageOfAvailableSpace = 0;
  policy.MaxSizeBytes = kMostBytes;
  policy.MaxSizeFiles = kMostEntries;
  llvm::pruneCache(folder_, policy);
}

}  // namespace bide
