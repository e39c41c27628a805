#include "codegen/emitters/memory_access.h"

#include "mlir/Dialect/SCF/IR/SCF.h"

using namespace mlir;

namespace bide {
namespace {

/// PyTorch's allocators align every buffer to at least this.
constexpr int64_t kWidestAccess = 16;
constexpr int64_t kMaxShuffledRuns = 4;

}  // namespace

/// Booleans take a byte, and 16-bit floats move as integers, which every target can mask and shuffle.
Type MemoryAccess::storedType(Type type) const {
  if (type.isInteger(1)) return builder_.getI8Type();
  return bytesPerElement(type) == 2 && !gpu_ ? builder_.getI16Type() : type;
}

Value MemoryAccess::toStored(Value value) {
  Type type = getElementTypeOrSelf(value);
  if (type.isInteger(1)) return lanes_.resize(value, storedType(type));
  return builder_.createOrFold<arith::BitcastOp>(lanes_.shaped(storedType(type), value), value);
}

Value MemoryAccess::fromStored(Value value, Type type) {
  if (type.isInteger(1)) return lanes_.compare(arith::CmpIPredicate::ne, value, lanes_.constant(storedType(type), 0));
  return builder_.createOrFold<arith::BitcastOp>(lanes_.shaped(type, value), value);
}

Value MemoryAccess::pointer(const Access& access, Value index) {
  return LLVM::GEPOp::create(builder_, lanes_.shaped(access.base.getType(), index), storedType(access.type),
                             access.base, ValueRange(index));
}

int64_t MemoryAccess::alignedElements(const Access& access) const {
  Expr first = access.address - lanes_.lane();
  int64_t elements = lanes_.count();
  while (elements > 1 && !first.exactDiv(elements)) elements /= 2;
  return elements;
}

unsigned MemoryAccess::alignment(const Access& access) const {
  return std::min(kWidestAccess, (gpu_ ? alignedElements(access) : 1) * bytesPerElement(access.type));
}

/// LLVM 22 miscompiles masks whose lanes it knows: for AVX2 it drops that of a half-masked load, and for AVX-512 it
/// widens the store of a lone byte. So each lane is made to depend on a zero that it cannot see.
Value MemoryAccess::hostMask(Value mask) {
  Value zero = lanes_.constant(builder_.getI32Type(), 0);
  auto hidden = LLVM::InlineAsmOp::create(builder_, zero.getType(), zero, "", "=r,0", /*has_side_effects=*/false,
                                          /*is_align_stack=*/false, LLVM::TailCallKind::None, LLVM::AsmDialectAttr(),
                                          ArrayAttr());
  return lanes_.apply<arith::OrIOp>(lanes_.spread(mask),
                                    lanes_.compare(arith::CmpIPredicate::ne, hidden.getRes(), zero));
}

/// Loads the two aligned runs that the lanes lie across, and shifts those.
Value MemoryAccess::loadUnaligned(const Access& access, function_ref<Value(Type, Value)> loadAligned) {
  int64_t count = lanes_.count();
  int64_t size = bytesPerElement(access.type);
  auto words = static_cast<int32_t>(count * size / 4);
  Type i32 = builder_.getI32Type();
  Expr first = access.address - lanes_.lane();
  SmallVector<Value> window;
  for (const Expr& element : {first, first + (count - 1)}) {
    Value start = lanes_.apply<arith::AndIOp>(lanes_.index(element), lanes_.index(-count));
    Value run = loadAligned(VectorType::get(words, i32), start);
    for (int32_t word = 0; word < words; ++word) window.push_back(lanes_.extract(run, word));
  }
  Value shift = lanes_.resize(lanes_.index(lanes_.ranges().mod(first, count) * size), i32);
  for (int32_t step = words / 2; step > 0; step /= 2) {
    Value bit = lanes_.apply<arith::AndIOp>(shift, lanes_.constant(i32, int64_t{4} * step));
    Value moves = lanes_.compare(arith::CmpIPredicate::ne, bit, lanes_.constant(i32, 0));
    for (int32_t word = 0; word < words + step; ++word)
      window[word] = lanes_.select(moves, window[word + step], window[word]);
  }
  Value bits = lanes_.apply<arith::ShLIOp>(shift, lanes_.constant(i32, 3));
  Value result = LLVM::PoisonOp::create(builder_, VectorType::get(words, i32));
  for (int32_t word = 0; word < words; ++word) {
    Value shifted = size < 4 ? LLVM::FshrOp::create(builder_, i32, window[word + 1], window[word], bits) : window[word];
    result = LLVM::InsertElementOp::create(builder_, result, shifted, lanes_.constant(i32, word));
  }
  return LLVM::BitcastOp::create(builder_, lanes_.vectorOf(storedType(access.type)), result);
}

/// Where the lanes lie close together in a fixed pattern, as in a reversal, a short stride or a repetition, loads the
/// runs that hold them and shuffles those. That is several times as fast as a gather. Null otherwise.
Value MemoryAccess::loadShuffled(const Access& access) {
  auto count = static_cast<int32_t>(lanes_.count());
  Expr first = lanes_.atLane(access.address, 0);
  if (lanes_.varies(first)) return {};
  SmallVector<int64_t> offsets;
  for (int32_t lane = 0; lane < count; ++lane) {
    Expr offset = lanes_.atLane(access.address, lane) - first;
    if (!offset.isConstant()) return {};
    offsets.push_back(offset.constantPart());
  }
  auto [lowest, highest] = std::ranges::minmax(offsets);
  auto size = static_cast<unsigned>(bytesPerElement(access.type));
  bool needsMask = access.mask || highest - lowest + 1 < count;
  if (highest - lowest >= kMaxShuffledRuns * count || (needsMask && size < 4)) return {};

  Type vector = lanes_.vectorOf(storedType(access.type));
  Value off = lanes_.spread(lanes_.constant(builder_.getI1Type(), 0));
  Value on = lanes_.spread(access.mask ? access.mask : lanes_.constant(builder_.getI1Type(), 1));
  Value result = LLVM::ZeroOp::create(builder_, vector);
  for (int64_t next = lowest; next <= highest; next += count) {
    int64_t start = std::max(lowest, std::min(next, highest + 1 - count));
    auto picks = llvm::to_vector(llvm::seq(count));
    // Each element is needed if any of the lanes that read it is.
    SmallVector<SmallVector<int32_t>> readers;
    SmallVector<size_t> readerCounts(count);
    for (auto [lane, offset] : llvm::enumerate(offsets)) {
      if (offset < next || offset >= next + count) continue;
      picks[lane] = count + static_cast<int32_t>(offset - start);
      size_t round = readerCounts[offset - start]++;
      if (round == readers.size()) readers.emplace_back(count, count);
      readers[round][offset - start] = static_cast<int32_t>(lane);
    }
    Value address = pointer(access, lanes_.index(first + start));
    Value needed = off;
    for (ArrayRef<int32_t> round : needsMask ? ArrayRef(readers) : ArrayRef<SmallVector<int32_t>>())
      needed = lanes_.apply<arith::OrIOp>(needed, LLVM::ShuffleVectorOp::create(builder_, on, off, round));
    Value run = needsMask ? Value(LLVM::MaskedLoadOp::create(builder_, vector, address, hostMask(needed),
                                                             LLVM::ZeroOp::create(builder_, vector), size, false))
                          : LLVM::LoadOp::create(builder_, vector, address, size);
    result = LLVM::ShuffleVectorOp::create(builder_, result, run, picks);
  }
  return result;
}

Value MemoryAccess::gather(const Access& access, Value indices) {
  Type vector = lanes_.vectorOf(storedType(access.type));
  auto size = static_cast<unsigned>(bytesPerElement(access.type));
  // With a mask, a processor whose gathers are slow would branch for each lane.
  indices = lanes_.select(access.mask, indices, lanes_.constant(lanes_.indexType(), 0));
  // Away from their edges, the lanes of a padding or a rotation follow one another.
  Value first = lanes_.extract(indices, 0);
  Value inOrder = lanes_.compare(arith::CmpIPredicate::eq, indices,
                                 lanes_.apply<arith::AddIOp>(first, lanes_.index(lanes_.lane())));
  auto choice =
      scf::IfOp::create(builder_, vector, LLVM::vector_reduce_and::create(builder_, builder_.getI1Type(), inOrder),
                        /*withElseRegion=*/true);
  OpBuilder::InsertionGuard guard(builder_);
  builder_.setInsertionPointToStart(choice.thenBlock());
  scf::YieldOp::create(builder_, LLVM::LoadOp::create(builder_, vector, pointer(access, first), size).getResult());
  builder_.setInsertionPointToStart(choice.elseBlock());
  Value all = lanes_.spread(lanes_.constant(builder_.getI1Type(), 1));
  scf::YieldOp::create(builder_, LLVM::masked_gather::create(builder_, vector, pointer(access, indices), all,
                                                             ValueRange(LLVM::ZeroOp::create(builder_, vector)), size)
                                     .getResult());
  return choice.getResult(0);
}

Value MemoryAccess::loadStored(const Access& access, bool invariant) {
  Type element = storedType(access.type);
  Type vector = lanes_.vectorOf(element);
  auto size = static_cast<unsigned>(bytesPerElement(element));
  // A masked lane reads the start of the buffer, which needs no branch.
  auto plain = [&](Type type, Value index, Value mask, unsigned align) -> Value {
    Value safe = lanes_.select(mask, index, lanes_.constant(lanes_.indexType(), 0));
    return LLVM::LoadOp::create(builder_, type, pointer(access, safe), align, false, false, invariant);
  };
  auto anyLane = [&] { return lanes_.reduce(ReduceKind::Max, access.mask); };
  if (!lanes_.varies(access.address)) return plain(element, lanes_.index(access.address), anyLane(), size);
  if (lanes_.isContiguous(access.address)) {
    Value first = lanes_.index(access.address - lanes_.lane());
    if (gpu_ && !VectorBuilder::isVector(access.mask) && alignment(access) * 4 <= lanes_.count() * size &&
        lanes_.count() * size >= kWidestAccess) {
      return loadUnaligned(access,
                           [&](Type type, Value index) { return plain(type, index, access.mask, kWidestAccess); });
    }
    // GPU allocations come in aligned units that are larger than any vector, so one lane inside puts all inside.
    bool safe = gpu_ && (!VectorBuilder::isVector(access.mask) || alignedElements(access) == lanes_.count());
    if (!access.mask || safe) return plain(vector, first, anyLane(), alignment(access));
    if (!gpu_) {
      return LLVM::MaskedLoadOp::create(builder_, vector, pointer(access, first), hostMask(access.mask),
                                        LLVM::ZeroOp::create(builder_, vector), size, false);
    }
  }
  if (Value shuffled = gpu_ ? Value() : loadShuffled(access)) return shuffled;
  Value indices = lanes_.index(access.address);
  if (!gpu_ && size >= 4) return gather(access, indices);
  return lanes_.assemble([&](int64_t lane) {
    Value index = lanes_.extract(indices, lane);
    return plain(element, index, lanes_.extract(access.mask, lane), size);
  });
}

Value MemoryAccess::load(const Access& access, bool invariant) {
  return fromStored(loadStored(access, invariant), access.type);
}

void MemoryAccess::forEachLane(const Access& access, function_ref<void(Value, int64_t)> body) {
  Value indices = lanes_.index(access.address);
  auto visit = [&](Value mask) {
    for (int64_t lane = 0; lane < lanes_.count(); ++lane) {
      lanes_.when(mask ? lanes_.extract(mask, lane) : Value(),
                  [&] { body(pointer(access, lanes_.extract(indices, lane)), lane); });
    }
  };
  if (!VectorBuilder::isVector(access.mask)) return lanes_.when(access.mask, [&] { visit({}); });
  if (gpu_) return visit(access.mask);
  // A branch for each lane would take as long as the scatter, and nearly always all are on.
  lanes_.when(lanes_.reduce(ReduceKind::Min, access.mask), [&] { visit({}); }, [&] { visit(access.mask); });
}

void MemoryAccess::store(const Access& access, Value value) {
  Value stored = toStored(value);
  auto size = static_cast<unsigned>(bytesPerElement(access.type));
  if (!lanes_.varies(access.address) && !VectorBuilder::isVector(value) && !VectorBuilder::isVector(access.mask)) {
    return lanes_.when(access.mask, [&] {
      LLVM::StoreOp::create(builder_, stored, pointer(access, lanes_.index(access.address)), size);
    });
  }
  auto byLane = [&] {
    forEachLane(access, [&](Value to, int64_t lane) {
      LLVM::StoreOp::create(builder_, lanes_.extract(stored, lane), to, size);
    });
  };
  if (!lanes_.isContiguous(access.address)) return byLane();
  stored = lanes_.spread(stored);
  Value first = pointer(access, lanes_.index(access.address - lanes_.lane()));
  auto whole = [&] { LLVM::StoreOp::create(builder_, stored, first, alignment(access)); };
  if (!VectorBuilder::isVector(access.mask)) return lanes_.when(access.mask, whole);
  if (gpu_) return lanes_.when(lanes_.reduce(ReduceKind::Min, access.mask), whole, byLane);
  LLVM::MaskedStoreOp::create(builder_, stored, first, hostMask(access.mask), size);
}

void MemoryAccess::accumulate(const Access& access, Value value, ReduceKind kind) {
  if (!gpu_ && lanes_.isContiguous(access.address)) {
    return store(access, combine(builder_, kind, load(access), lanes_.spread(value)));
  }
  if (isa<FloatType>(access.type) && lanes_.isContiguous(access.address) && alignment(access) == kWidestAccess &&
      !VectorBuilder::isVector(access.mask)) {
    return lanes_.when(access.mask, [&] {
      LLVM::AtomicRMWOp::create(builder_, LLVM::AtomicBinOp::fadd,
                                pointer(access, lanes_.index(access.address - lanes_.lane())), lanes_.spread(value),
                                LLVM::AtomicOrdering::monotonic, "device");
    });
  }
  forEachLane(access, [&](Value to, int64_t lane) {
    Value addend = lanes_.extract(value, lane);
    if (gpu_) {
      auto operation = isa<FloatType>(access.type) ? LLVM::AtomicBinOp::fadd : LLVM::AtomicBinOp::add;
      if (kind == ReduceKind::Max) operation = LLVM::AtomicBinOp::max;
      LLVM::AtomicRMWOp::create(builder_, operation, to, addend, LLVM::AtomicOrdering::monotonic, "device");
    } else {
      Value before = LLVM::LoadOp::create(builder_, access.type, to);
      LLVM::StoreOp::create(builder_, combine(builder_, kind, before, addend), to);
    }
  });
}

}  // namespace bide
