// An entry's file is named by a digest of its key, and holds a checksum and the value.
#include "codegen/cache/disk_cache.h"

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

namespace {

constexpr size_t kDigestBytes = 16;
constexpr uint64_t kMaxBytes = uint64_t{1} << 30;
constexpr uint64_t kMaxEntries = 50'000;

std::string digestOf(const llvm::Twine& text) {
  return llvm::toHex(llvm::BLAKE3::hash<kDigestBytes>(llvm::arrayRefFromStringRef(text.str())), /*LowerCase=*/true);
}

/// What the code depends on besides its key: this library, which holds LLVM and libdevice, and the host.
const std::string& environment() {
  static const std::string kDigest = [] {
    Dl_info library{};
    struct stat file{};
    if (dladdr(&kMaxBytes, &library) == 0 || stat(library.dli_fname, &file) != 0) return std::string();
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
std::string DiskCache::pathOf(const std::string& name) const { return folder_ + "/llvmcache-" + name; }

std::optional<std::string> DiskCache::read(const std::string& key) const {
  if (folder_.empty()) return std::nullopt;
  std::string name = digestOf(environment() + key);
  std::ifstream file(pathOf(name), std::ios::binary);
  std::ostringstream contents;
  contents << file.rdbuf();
  std::string entry = contents.str();
  llvm::StringRef value = llvm::StringRef(entry).substr(2 * kDigestBytes);
  if (!entry.starts_with(digestOf(name + value))) return std::nullopt;
  return value.str();
}

void DiskCache::write(const std::string& key, const std::string& value) const {
  if (folder_.empty()) return;
  std::string name = digestOf(environment() + key);
  std::string path = pathOf(name);
  std::string temporary = path + "." + std::to_string(getpid());
  std::ofstream file(temporary, std::ios::binary);
  file << digestOf(name + value) << value;
  file.close();
  if (!file || std::rename(temporary.c_str(), path.c_str()) != 0) std::ignore = std::remove(temporary.c_str());
}

void DiskCache::prune() const {
  if (folder_.empty()) return;
  llvm::CachePruningPolicy policy;
  policy.Expiration = {};
  policy.MaxSizePercentageOfAvailableSpace = 0;
  policy.MaxSizeBytes = kMaxBytes;
  policy.MaxSizeFiles = kMaxEntries;
  llvm::pruneCache(folder_, policy);
}

}  // namespace bide
