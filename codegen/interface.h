// Where the two libraries meet: a Trace goes in and a Plan comes out, both as plain data.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <variant>
#include <vector>

namespace bide::compiler {

enum class DType : uint8_t {
  Bool,
  UInt8,
  UInt16,
  UInt32,
  UInt64,
  Int8,
  Int16,
  Int32,
  Int64,
  Float16,
  BFloat16,
  Float32,
  Float64,
  Float8E4M3,
  Float8E5M2,
  Complex64,
  Complex128
};

/// An integer that may depend on symbols, whose values come with each run.
struct Size {
  /// One step of a postfix program.
  struct Token {
    enum class Kind : uint8_t { Constant, Symbol, Add, Multiply, Divide, Modulo };
    Kind kind;
    int64_t value = 0;
    /// A symbol's usual value, for tuning, or 0.
    int64_t hint = 0;
  };

  Size(int64_t value = 0) : constant(value) {}
  static Size symbol(int index, int64_t factor = 1);
  int64_t evaluate(std::span<const int64_t> symbols) const { return program.empty() ? constant : run(symbols); }
  int64_t run(std::span<const int64_t> symbols) const;

  int64_t constant;
  std::vector<Token> program;
};

/// A tensor, in elements of `buffer`. In a Plan, `buffer` is a slot.
struct View {
  int buffer = 0;
  DType dtype = DType::Float32;
  std::vector<Size> sizes;
  std::vector<Size> strides;
  Size offset;
};

/// An argument of an ATen op.
struct Argument {
  enum class Kind : uint8_t {
    None,
    Bool,
    Int,
    Float,
    /// Its `items` are the real and the imaginary part.
    Complex,
    String,
    DType,
    List,
    /// The node's operand number `integer`.
    Tensor,
    /// The node's run-time scalar number `integer`.
    Scalar,
    /// Likewise, but given as a 0-dim tensor of `dtype` on the host.
    HostTensor,
  };
  Kind kind = Kind::None;
  DType dtype = DType::Float32;
  int64_t integer = 0;
  double real = 0;
  std::string text;
  std::vector<Argument> items;
};

struct SourceLine {
  std::string file;
  int line = 0;
};

struct Trace {
  struct Buffer {
    /// Never complex. A view may have another.
    DType dtype;
    Size elements;
    /// Has contents when the graph starts.
    bool input = false;
    bool written = false;
    /// Can be read after the graph has run.
    bool live = false;
  };
  struct Node {
    /// Such as "add.Tensor".
    std::string op;
    std::vector<std::pair<std::string, Argument>> arguments;
    std::vector<View> operands;
    /// The operands that the op writes.
    std::vector<int> mutated;
    std::vector<View> results;
    /// The graph's number of this node's first scalar.
    int firstScalar = 0;
    /// Keeps its eager kernel.
    bool opaque = false;
    SourceLine source;
  };

  std::vector<Buffer> buffers;
  /// Int64 or Float64 for each run-time scalar.
  std::vector<DType> scalars;
  std::vector<Node> nodes;
};

struct Target {
  /// The simulator runs GPU kernels on the host, with the CPU's arithmetic.
  enum class Kind : uint8_t { Cpu, Cuda, Simulator };
  Kind kind = Kind::Cpu;
  int architecture = 90;
  int smCount = 132;
  int threadsPerSm = 2048;
  /// All that the device has.
  int64_t memoryBytes = int64_t{80} << 30;
  /// Which matmuls become kernels for a GPU's tensor cores: those that gain by it, all that can, or none.
  enum class Matmuls : uint8_t { ByCost, All, None };
  Matmuls matmuls = Matmuls::ByCost;
  bool allowsWgmma = true;
  /// Where kernels are kept between processes, if anywhere.
  std::string cacheFolder;
  /// The path of NVIDIA's assembler. Without it, kernels have no cubin.
  std::string ptxas;
  /// Whether a long compile counts its kernels on the terminal.
  bool showsProgress = true;

  bool isGpu() const { return kind != Kind::Cpu; }
  bool hasWgmma() const { return allowsWgmma && architecture == 90; }
};

/// A batch of matrices that TMA copies to shared memory, in boxes whose rows are 128 bytes long and swizzled.
struct TensorMap {
  /// The word that has the address of its buffer.
  int word;
  int64_t offsetBytes;
  DType dtype;
  /// The innermost first.
  std::array<int64_t, 3> sizes;
  /// Of all but the innermost.
  std::array<int64_t, 2> strideBytes;
  std::array<int64_t, 2> box;
};

/// Compiled code. It takes an array of 8-byte words, and divides its work into tasks: blocks, on a GPU.
struct Kernel {
  using HostFunction = void (*)(const int64_t* words, int64_t firstTask, int64_t endTask);

  /// Equal names mean equal code.
  std::string name;
  Size tasks;
  int threadsPerBlock = 0;
  /// The dynamic shared memory of a block.
  int sharedBytes = 0;
  /// If there are any, their descriptors are a second parameter.
  std::vector<TensorMap> tensorMaps;
  /// The fewest tasks that are worth a CPU thread; 0 if the tasks must run in order.
  int64_t grain = 0;
  /// The launches that can share one grid, each with its own run of words.
  int batch = 1;
  /// It waits for the kernel before it by itself, so its launch may overlap the end of that one.
  bool waitsForPredecessor = false;
  std::string ptx;
  /// May be missing, or be too new for the driver.
  std::string cubin;
  HostFunction function = nullptr;
  std::shared_ptr<void> code;
};

struct Plan {
  struct Word {
    enum class Kind : uint8_t {
      /// The address of slot `index`, plus `value` bytes.
      Slot,
      Scalar,
      Symbol,
      /// The address of the error flags: a failed check sets flag 0 and the flag that it was given.
      ErrorFlags,
      /// The flag for check `index`.
      ErrorCode,
    };
    Kind kind;
    int index = 0;
    int64_t value = 0;
  };
  struct Launch {
    std::shared_ptr<const Kernel> kernel;
    /// `count` runs of words, one after the other.
    std::vector<Word> words;
    int count = 1;
  };
  /// Runs a node's eager kernel, whose results become the slots of `results`.
  struct Call {
    int node;
    std::vector<View> operands;
    std::vector<View> results;
  };
  struct Copy {
    int from;
    int to;
  };
  struct Step {
    /// Those that need memory before it starts, which a call's results do not.
    void forEachSlot(const auto& visit) const {
      if (const auto* launch = std::get_if<Launch>(&action)) {
        for (const Word& word : launch->words) {
          if (word.kind == Word::Kind::Slot) visit(word.index);
        }
      } else if (const auto* call = std::get_if<Call>(&action)) {
        for (const View& view : call->operands) visit(view.buffer);
      } else {
        visit(std::get<Copy>(action).from);
        visit(std::get<Copy>(action).to);
      }
    }

    std::vector<int> allocate;
    std::variant<Launch, Call, Copy> action;
    std::vector<int> release;
    std::vector<int> writes;
    /// The latest of the nodes that it does work for.
    int lastNode = 0;
  };

  /// A slot is an allocation. The first slots are the trace's buffers, of which the inputs come with memory.
  std::vector<Size> slotBytes;
  std::vector<Step> steps;
  /// For each buffer that is written and live, the slot that holds it in the end; otherwise -1.
  std::vector<int> results;
  /// The node of each index check.
  std::vector<int> checks;
  int kernelsCompiled = 0;
  int kernelsFromDisk = 0;
  /// Whether the plan itself was read from disk, so that no pass ran.
  bool fromDisk = false;
};

// These throw std::runtime_error.

Plan compile(const Trace& trace, const Target& target);
/// Makes each step allocate the slots that it is the first to use, and release those that it is the last to use.
void planLifetimes(const Trace& trace, Plan& plan);
/// Whether the compiler has a rule for an op such as "add.Tensor".
bool hasRule(const std::string& op);
bool supportsCuda();
/// Runs a kernel that was compiled for the simulator, on `count` runs of words.
void simulate(const Kernel& kernel, const int64_t* words, int64_t blocks, int count);
/// The main function of bide-opt.
int optMain(int argc, char** argv);

}  // namespace bide::compiler
