#include "tracer/ops/op_meta.h"

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/InferenceMode.h>

#include "tracer/ops/overlap.h"

namespace bide {
namespace {

using Returned = OpMeta::Returned;
using torch::jit::Stack;

EagerOp describeCall(const OpCall& call) {
  EagerOp eager{.handle = call.op.handle,
                .arguments = copyArguments(call),
                .globalState = call.globalState,
                .callsLibrary = call.op.callsLibraryOn(call.device.is_cuda()),
                .isCapturable = call.op.capturable,
                .isForeign = call.op.foreign,
                .isCollective = call.op.standsForCollective,
                .counter = call.op.counterOn(call.device.is_cuda())};
  eager.placeholders.assign(call.operandPlaceholders.begin(), call.operandPlaceholders.end());
  eager.placeholders.insert(eager.placeholders.end(), call.scalarPlaceholders.begin(), call.scalarPlaceholders.end());
  for (const Placeholder& placeholder : eager.placeholders) setArgument(eager.arguments, placeholder, {});
  if (call.op.generator) eager.arguments[*call.op.generator] = {};
  return eager;
}

/// Generators read their state straight from host memory, and cannot be guarded.
bool mayBeGeneratorState(const Layout& layout, c10::Device device) {
  constexpr int64_t kCpuStateBytes = 5056;
  constexpr int64_t kCudaStateBytes = 16;
  return device.is_cpu() && layout.dtype == c10::kByte && layout.sizes.size() == 1 &&
         (layout.numel() == kCpuStateBytes || layout.numel() == kCudaStateBytes);
}

/// Compares the state before a kernel runs with the state after.
class Observer {
 public:
  Observer(const OpCall& call, Tensors operands)
      : meta_(std::make_unique<OpMeta>(OpMeta{.op = &call.op, .key = call.key(), .deferrable = true})),
        eager_(describeCall(call)),
        operands_(std::move(operands)),
        device_(call.device) {
    for (size_t i = 0; i < operands_.size(); ++i) {
      layouts_.push_back(Layout::of(operands_[i]));
      Layout layout = Layout::of(*call.operands[i]);
      meta_->operands.push_back(
          {layout, layout.span(), call.operandPlaceholders[i].item, call.isWritten(i), versionOf(operands_[i])});
      storages_.insert(&storageOf(operands_[i]));
    }
    if (call.op.random) generator_ = call.generator();
    if (generator_.defined()) before_ = reserveDraws(generator_, 0);
  }

  std::unique_ptr<OpMeta> finish(c10::ArrayRef<c10::IValue> returned) {
    for (size_t i = 0; i < operands_.size(); ++i) compare(meta_->operands[i], layouts_[i], operands_[i]);
    if (meta_->op->recurs) findSharedStorages(returned);
    for (const c10::IValue& value : returned) meta_->returns.push_back(describe(value));
    if (generator_.defined()) meta_->philoxIncrement = reserveDraws(generator_, 0).offset - before_.offset;
    meta_->finishLayouts(device_);
    eager_.drawsRandomly = meta_->philoxIncrement != 0;
    meta_->eager = std::make_shared<EagerOp>(std::move(eager_));
    return std::move(meta_);
  }

 private:
  void compare(OpMeta::Operand& operand, const Layout& before, const at::Tensor& after) {
    operand.versionBumps = versionOf(after) - operand.versionBumps;
    if (Layout::of(after) == before) return;
    operand.resized = Layout::of(after);
    meta_->resizes = true;
    if (operand.span != 0 || after.storage_offset() != 0) meta_->deferrable = false;
  }

  void findSharedStorages(c10::ArrayRef<c10::IValue> returned) {
    absl::flat_hash_set<const c10::StorageImpl*> seen;
    for (const at::Tensor& tensor : tensorsIn(returned)) {
      if (tensor.defined() && !seen.insert(&storageOf(tensor)).second && !storages_.contains(&storageOf(tensor)))
        shared_.try_emplace(&storageOf(tensor));
    }
  }

  /// The first part makes all of the storage a result.
  Returned describePart(const at::Tensor& tensor, int position, std::optional<int>& whole) {
    if (!whole) {
      whole = static_cast<int>(meta_->results.size());
      meta_->results.push_back(
          {Layout::of(wholeStorageOf(tensor)), 0, static_cast<int64_t>(tensor.storage().nbytes())});
      eager_.results.push_back(position);
      eager_.wholeResults.push_back(*whole);
    }
    return {.kind = Returned::Kind::PartOfResult,
            .index = *whole,
            .layout = Layout::of(tensor),
            .offset = tensor.storage_offset()};
  }

  Returned describe(const c10::IValue& value) {
    if (value.isTensor()) return describeTensor(value.toTensor(), returnedTensors_++);
    if (!value.isTensorList()) return {.kind = Returned::Kind::Value, .value = value};
    Returned list{.kind = Returned::Kind::List};
    for (const c10::IValue& item : value.toListRef()) list.items.push_back(describe(item));
    return list;
  }

  Returned describeTensor(const at::Tensor& tensor, int position) {
    if (!tensor.defined()) return {.kind = Returned::Kind::Value, .value = tensor};
    for (size_t i = 0; i < operands_.size(); ++i) {
      if ((meta_->operands[i].written || meta_->op->recurs) && meta_->operands[i].item == Placeholder::kWhole &&
          tensor.is_same(operands_[i])) {
        return {.kind = Returned::Kind::Argument, .index = eager_.placeholders[i].argument};
      }
    }
    if (auto whole = tensor.has_storage() ? shared_.find(&storageOf(tensor)) : shared_.end(); whole != shared_.end())
      return describePart(tensor, position, whole->second);
    // Memory-efficient attention tells its backward where in the random stream it was.
    if (generator_.defined() && tensor.is_cpu() && tensor.dim() == 0 && tensor.scalar_type() == c10::kLong) {
      return {.kind = std::exchange(sawSeed_, true) ? Returned::Kind::Offset : Returned::Kind::Seed};
    }
    if (!isPlain(tensor) || tensor.device() != device_ || !toCompilerType(tensor.scalar_type()) ||
        !storages_.insert(&storageOf(tensor)).second) {
      meta_->deferrable = false;
      return {};
    }
    auto bytes = static_cast<int64_t>(tensor.storage().nbytes());

    meta_->results.push_back({Layout::of(tensor), tensor.storage_offset(), bytes});
    eager_.results.push_back(position);
    return {.kind = Returned::Kind::Result, .index = static_cast<int>(meta_->results.size() - 1)};
  }

  std::unique_ptr<OpMeta> meta_;
  EagerOp eager_;
  Tensors operands_;
  std::vector<Layout> layouts_;
  c10::Device device_;
  absl::flat_hash_set<const c10::StorageImpl*> storages_;
  /// The new storages that several returned tensors lie in, each with its result.
  absl::flat_hash_map<const c10::StorageImpl*, std::optional<int>> shared_;
  at::Generator generator_;
  PhiloxState before_{};
  int returnedTensors_ = 0;
  bool sawSeed_ = false;
};

/// Stand-ins for the operands. All that are read share one block of zeros, and all that are written another.
class Dummies {
 public:
  explicit Dummies(const OpCall& call) {
    std::array<int64_t, 2> sizes{};
    for (size_t i = 0; i < call.operands.size(); ++i) {
      int64_t& size = sizes.at(call.isWritten(i) ? 1 : 0);
      size = std::max(size, bytesFor(*call.operands[i], layoutFor(call, i)));
    }
    {
      CleanDispatch clean;
      for (size_t i = 0; i < blocks_.size(); ++i) {
        blocks_.at(i) = allocate(call.device, sizes.at(i));
        tensorOver(blocks_.at(i).get(), sizes.at(i), call.device, {c10::kByte, {sizes.at(i)}, {1}}, 0).zero_();
      }
    }
    for (size_t i = 0; i < call.operands.size(); ++i) {
      const at::Tensor& real = *call.operands[i];
      c10::InferenceMode likeReal(real.is_inference());
      void* block = real.numel() == 0 ? nullptr : blocks_.at(call.isWritten(i) ? 1 : 0).get();
      c10::Allocator* grower = block == nullptr ? allocatorFor(call.device.type()) : nullptr;
      Layout layout = layoutFor(call, i);
      tensors.push_back(
          tensorOver(storageOver({block, call.device}, bytesFor(real, layout), grower), layout, offsetFor(real)));
      tensors.back()._set_conj(real.is_conj());
    }
    // Weights that are all zero would end the CUDA context.
    if (call.op.baseName == "multinomial") {
      CleanDispatch clean;
      tensors[0].as_strided({Layout::of(tensors[0]).span()}, {1}).fill_(1);
    }
  }

  Tensors tensors;

 private:
  /// As misaligned as the real one.
  static int64_t offsetFor(const at::Tensor& real) { return real.numel() == 0 ? 0 : real.storage_offset() % 16; }
  static int64_t bytesFor(const at::Tensor& real, const Layout& layout) {
    return (offsetFor(real) + layout.span()) * real.element_size();
  }

  /// All indices are zero, so the target of an indexed write in place, such as a cache, needs only its first slice.
  static Layout layoutFor(const OpCall& call, size_t operand) {
    const at::Tensor& real = *call.operands[operand];
    Layout layout = Layout::of(real);
    if (operand != 0 || !call.op.indexes || !call.isWritten(0) || real.numel() == 0 || !real.is_contiguous())
      return layout;
    for (int64_t dim : indexedDims(call)) {
      if (dim >= -real.dim() && dim < real.dim()) layout.sizes[c10::maybe_wrap_dim(dim, real.dim())] = 1;
    }
    int64_t stride = 1;
    for (int64_t dim = real.dim(); dim-- > 0; stride *= layout.sizes[dim]) layout.strides[dim] = stride;
    return layout;
  }

  static c10::SmallVector<int64_t> indexedDims(const OpCall& call) {
    const c10::IValue& where = call.arguments[1];
    if (where.isInt()) return {where.toInt()};
    c10::SmallVector<int64_t> dims;
    for (int64_t dim = 0;
         const c10::IValue& index : where.isList() ? where.toListRef() : c10::ArrayRef<c10::IValue>()) {
      if (index.isTensor() && index.toTensor().defined()) {
        if (index.toTensor().element_size() == 1) return {};
        dims.push_back(dim);
      }
      ++dim;
    }
    return dims;
  }

  std::array<c10::DataPtr, 2> blocks_;
};

c10::IValue build(const Returned& returned, std::span<c10::IValue> arguments, std::span<at::Tensor> made,
                  PhiloxState draws) {
  switch (returned.kind) {
    case Returned::Kind::Value: return returned.value;
    case Returned::Kind::Argument: return std::move(arguments[returned.index]);
    case Returned::Kind::Result: return std::move(made[returned.index]);
    case Returned::Kind::PartOfResult:
      return tensorOver(made[returned.index].storage(), returned.layout, returned.offset);
    case Returned::Kind::Seed: return hostTensorFrom(static_cast<int64_t>(draws.seed), c10::kLong);
    case Returned::Kind::Offset: return hostTensorFrom(static_cast<int64_t>(draws.offset), c10::kLong);
    case Returned::Kind::List: break;
  }
  c10::List<at::Tensor> list;
  for (const Returned& item : returned.items) list.push_back(build(item, arguments, made, draws).toTensor());
  return list;
}

}  // namespace

void setArgument(Stack& arguments, const Placeholder& placeholder, c10::IValue value) {
  if (placeholder.item == Placeholder::kWhole) {
    arguments[placeholder.argument] = std::move(value);
  } else {
    arguments[placeholder.argument].toList().set(placeholder.item, std::move(value));
  }
}

Stack copyArguments(const OpCall& call) {
  Stack arguments = call.arguments.vec();
  for (c10::IValue& argument : arguments) {
    if (argument.isList()) argument = argument.toList().copy();
  }
  return arguments;
}

OpMeta::Values OpMeta::buildReturns(std::span<c10::IValue> arguments, std::span<at::Tensor> made,
                                    PhiloxState draws) const {
  Values values;
  for (const Returned& returned : returns) values.push_back(build(returned, arguments, made, draws));
  return values;
}

void OpMeta::takeOperands(const OpCall& call) {
  key = call.key();
  for (size_t i = 0; i < operands.size(); ++i) {
    operands[i].layout = Layout::of(*call.operands[i]);
    operands[i].span = operands[i].layout.span();
  }
  if (std::ranges::count(op->arguments, NumberUse::Size, &OpInfo::Argument::numbers) == 0) return;
  EagerOp resized = describeCall(call);
  resized.results = eager->results;
  eager = std::make_shared<EagerOp>(std::move(resized));
}

void OpMeta::finishLayouts(c10::Device device) {
  bytesMoved = 0;
  for (const auto& [layout, span, item, written, bumps, resized] : operands) {
    if (written && (mayOverlapItself(layout) || mayBeGeneratorState(layout, device))) deferrable = false;
    bytesMoved += std::min(layout.numel(), span) * layout.itemSize();
  }
  for (const Result& result : results) {
    if (mayBeGeneratorState(result.layout, device)) deferrable = false;
    bytesMoved += result.bytes;
  }
}

std::unique_ptr<OpMeta> learnByRunning(const OpCall& call, Stack& stack, RunKernel run) {
  Tensors operands;
  for (const at::Tensor* operand : call.operands) operands.push_back(*operand);
  Observer observer(call, std::move(operands));
  size_t returnCount = call.op.handle.schema().returns().size();
  run(stack);
  return observer.finish(torch::jit::last(stack, returnCount));
}

std::unique_ptr<OpMeta> learnByProbing(const OpCall& call, RunKernel run) {
  ThreadModeGuard bypass(ThreadMode::Bypass);
  c10::DeviceGuard device(call.device);
  std::optional<PhiloxGuard> draws;
  if (call.op.random) draws.emplace(call.generator(), reserveDraws(call.generator(), 0));
  try {
    Dummies dummies(call);
    Stack stack = copyArguments(call);
    for (size_t i = 0; i < call.operands.size(); ++i)
      setArgument(stack, call.operandPlaceholders[i], dummies.tensors[i]);
    Observer observer(call, dummies.tensors);
    run(stack);
    return observer.finish(stack);
  } catch (const std::exception&) {
    return nullptr;
  }
}

}  // namespace bide
