#include "codegen/inspect/saved_graph.h"

#include "mlir/Parser/Parser.h"

using namespace mlir;

namespace bide {
namespace {

/// A change to the syntax or meaning of the trace's ops needs a new version, and a migration in `readSavedGraph`.
/// Format 2 only adds to 1: complex and 8-bit floats, and views of another dtype than their buffer's.
constexpr int kFormat = 2;
constexpr StringLiteral kHeader = "// bide graph, format ";
constexpr int kMaxNesting = 256;
constexpr int kMaxAliasDepth = 8;
constexpr size_t kMaxExpansion = size_t{256} << 20;
constexpr size_t kMaxQuoted = 40;

[[noreturn]] void refuse(const std::string& name, StringRef text, size_t position, const Twine& cause) {
  throw std::runtime_error((name + ":" + Twine(text.take_front(position).count('\n') + 1) + ": " + cause).str());
}

/// A graph with no header was written by hand, in the current format.
void checkFormat(StringRef text, const std::string& name) {
  size_t start = text.find(kHeader);
  if (start == StringRef::npos || (start != 0 && text[start - 1] != '\n')) return;
  StringRef version = text.drop_front(start + kHeader.size()).split('\n').first.trim();
  uint64_t format = 0;
  if (version.getAsInteger(10, format) || format == 0) refuse(name, text, start, "the format version is damaged");
  if (format > kFormat) {
    refuse(name, text, start,
           "a newer Bide saved this in format " + version + ", and this one reads up to format " + Twine(kFormat));
  }
}

/// The length of the string or comment that `text` starts with, or else 1.
size_t tokenLength(StringRef text) {
  if (text.starts_with("//")) return std::min(text.find('\n'), text.size());
  if (text[0] != '"') return 1;
  size_t end = 1;
  while (end < text.size() && text[end] != '"' && text[end] != '\n') end += text[end] == '\\' ? 2 : 1;
  return std::min(end + 1, text.size());
}

/// MLIR's parser recurses, so nesting is measured before it runs.
void checkNesting(StringRef text, const std::string& name) {
  int depth = 0;
  for (size_t i = 0; i < text.size(); i += tokenLength(text.drop_front(i))) {
    if (StringRef("([{<").contains(text[i]) && ++depth > kMaxNesting)
      refuse(name, text, i, "nests deeper than " + Twine(kMaxNesting));
    bool isArrow = text[i] == '>' && i != 0 && text[i - 1] == '-';
    if (StringRef(")]}>").contains(text[i]) && !isArrow) depth = std::max(0, depth - 1);
  }
}

bool isNamePart(char letter) { return llvm::isAlnum(letter) || StringRef("_.$").contains(letter); }

/// MLIR's other attributes and types have parsers that recurse, or that allocate what the text asks for.
void checkSyntax(StringRef text, const std::string& name) {
  for (size_t i = 0; i < text.size();) {
    StringRef word = text.drop_front(i).take_while(isNamePart);
    bool isOurs = llvm::is_contained({"", "tensor", "array", "complex", "fused", "fastmath", "overflow"}, word) ||
                  word.starts_with("bide.") || word.starts_with("arith.") || word.ends_with("xcomplex");
    bool isForeign = llvm::is_contained({"affine_map", "affine_set", "dense", "dense_resource", "sparse"}, word);
    StringRef rest = text.drop_front(i + word.size());
    if (isForeign || (!isOurs && rest.starts_with("<")))
      refuse(name, text, i, "'" + word.take_front(kMaxQuoted) + "' is not part of a graph's syntax");
    if (rest.starts_with("{-#")) refuse(name, text, i, "resources are not part of a graph's syntax");
    i += word.empty() ? tokenLength(rest) : word.size();
  }
}

/// Aliases of aliases can stand for more text, and deeper nesting, than a file has room for.
void checkAliases(StringRef text, const std::string& name) {
  struct Expansion {
    size_t bytes = 0;
    int depth = 0;
  };
  llvm::StringMap<Expansion> aliases;
  Expansion* open = nullptr;
  size_t total = 0;
  for (size_t i = 0, length = 0; i < text.size(); i += length) {
    StringRef rest = text.drop_front(i);
    length = tokenLength(rest);
    Expansion used{length};
    if (rest[0] == '#' || rest[0] == '!') {
      length += rest.drop_front().take_while([](char letter) { return isNamePart(letter) || letter == '-'; }).size();
      if (rest.drop_front(length).ltrim().starts_with("=")) open = &aliases[rest.take_front(length)];
      used = aliases.lookup(rest.take_front(length));
    } else if (rest.starts_with("module") || rest.starts_with("func.func")) {
      open = nullptr;
    }
    total += used.bytes;
    if (open != nullptr) *open = {open->bytes + used.bytes, std::max(open->depth, used.depth + 1)};
    if (total > text.size() + kMaxExpansion || used.depth > kMaxAliasDepth)
      refuse(name, text, i, "its aliases stand for too much text, or nest too deep");
  }
}

}  // namespace

std::string toText(Operation* op, bool withLocations) {
  std::string text;
  llvm::raw_string_ostream stream(text);
  op->print(stream, OpPrintingFlags().useLocalScope().enableDebugInfo(withLocations));
  return text + "\n";
}

std::string writeSavedGraph(ModuleOp trace) {
  return kHeader.str() + std::to_string(kFormat) + "\n" + toText(trace, /*withLocations=*/true);
}

OwningOpRef<ModuleOp> readSavedGraph(Compilation& compilation, StringRef text, const std::string& name) {
  text.consume_front("\xEF\xBB\xBF");
  if (size_t zero = text.find('\0'); zero != StringRef::npos)
    refuse(name, text, zero, "has a zero byte, and so is not UTF-8 text");
  checkFormat(text, name);
  checkNesting(text, name);
  checkSyntax(text, name);
  checkAliases(text, name);
  OwningOpRef<ModuleOp> module = parseSourceString<ModuleOp>(text, &compilation.context, name);
  compilation.check(success(static_cast<bool>(module)));
  auto isGraph = [](func::FuncOp function) { return !function.isExternal(); };
  if (llvm::none_of(module->getOps<func::FuncOp>(), isGraph)) refuse(name, text, text.size(), "holds no graph");
  return module;
}

std::string withoutLocations(StringRef text) {
  std::string result;
  bool inLocation = false;
  for (size_t length = 0; !text.empty(); text = text.drop_front(length)) {
    length = tokenLength(text);
    inLocation = (inLocation && text[0] != '\n') || text.starts_with(" loc(\"") || text.starts_with(" loc(unknown)");
    if (!inLocation) result += text.take_front(length);
    if (text[0] == ')') inLocation = false;
  }
  return result;
}

}  // namespace bide
