#include "tracer/support/trace_dump.h"

#include <absl/strings/str_cat.h>

#include <cstdio>
#include <cstdlib>

#include "codegen/inspect.h"

namespace bide {

std::filesystem::path saveTrace(const compiler::Trace& trace, const std::filesystem::path& folder,
                                const std::string& ending) {
  std::string text = compiler::print(trace, ending);
  std::filesystem::create_directories(folder);
  static std::filesystem::path lastFolder;
  static int number = 0;
  if (std::exchange(lastFolder, folder) != folder) number = 0;
  while (true) {
    std::filesystem::path path = folder / absl::StrCat("graph-", absl::Dec(number++, absl::kZeroPad4), ".mlir");
    std::FILE* file = std::fopen(path.c_str(), "wx");
    if (file == nullptr && errno == EEXIST) continue;
    bool written = file != nullptr && std::fwrite(text.data(), 1, text.size(), file) == text.size();
    if (file != nullptr) written &= std::fclose(file) == 0;
    if (!written) throw std::system_error(errno, std::generic_category(), "cannot write " + path.string());
    return path;
  }
}

std::filesystem::path saveTraceTemporarily(const compiler::Trace& trace) {
  std::string folder = std::filesystem::temp_directory_path() / "bide-XXXXXX";
  if (mkdtemp(folder.data()) == nullptr)
    throw std::system_error(errno, std::generic_category(), "cannot make " + folder);
  return saveTrace(trace, folder);
}

}  // namespace bide
