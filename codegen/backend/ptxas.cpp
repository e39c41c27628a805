#include "codegen/backend/ptxas.h"

#include <map>
#include <mutex>

#include "llvm/Support/FileSystem.h"
#include "llvm/Support/FileUtilities.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/Program.h"

namespace bide {

std::string assemble(const std::string& ptx, const compiler::Target& target) {
  llvm::SmallString<128> input;
  llvm::SmallString<128> output;
  if (target.ptxas.empty() || llvm::sys::fs::createTemporaryFile("bide", "ptx", input)) return {};
  llvm::FileRemover removeInput(input);
  if (llvm::sys::fs::createTemporaryFile("bide", "cubin", output)) return {};
  llvm::FileRemover removeOutput(output);
  if (llvm::sys::writeFileWithEncoding(input, ptx)) return {};

  std::string chip = "-arch=sm_" + std::to_string(target.architecture);
  if (llvm::StringRef(ptx).contains(".target sm_90a")) chip += "a";
  llvm::StringRef nowhere = "";
  if (llvm::sys::ExecuteAndWait(target.ptxas, {target.ptxas, chip, input, "-o", output}, /*Env=*/std::nullopt,
                                {nowhere, nowhere, nowhere}) != 0) {
    return {};
  }
  auto cubin = llvm::MemoryBuffer::getFile(output);
  return cubin ? (*cubin)->getBuffer().str() : std::string();
}

std::string assemblerVersion(const compiler::Target& target) {
  static std::mutex mutex;
  static auto* const kVersions = new std::map<std::string, std::string>;
  std::scoped_lock lock(mutex);
  auto [entry, isNew] = kVersions->try_emplace(target.ptxas);
  llvm::SmallString<128> output;
  if (!isNew || target.ptxas.empty() || llvm::sys::fs::createTemporaryFile("bide", "txt", output)) return entry->second;
  llvm::FileRemover removeOutput(output);
  llvm::StringRef nowhere = "";
  llvm::sys::ExecuteAndWait(target.ptxas, {target.ptxas, "--version"}, /*Env=*/std::nullopt,
                            {nowhere, output.str(), nowhere});
  if (auto text = llvm::MemoryBuffer::getFile(output)) entry->second = (*text)->getBuffer().str();
  return entry->second;
}

}  // namespace bide
