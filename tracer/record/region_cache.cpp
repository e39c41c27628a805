#include "tracer/record/region_cache.h"

namespace bide {
namespace {

/// About 16 MB. Past it, all recordings are dropped.
constexpr size_t kMaxStoredUses = 1'000'000;

/// The run-time numbers that an op was called with, which are all but its place in the random stream.
size_t givenScalars(const OpMeta& meta) { return meta.eager->placeholders.size() - meta.operands.size(); }

}  // namespace

/// Describes the end of the graph in terms of a region's inputs.
class RegionCache::Collector {
 public:
  Collector(const Graph& graph, const Capture& capture, const Inputs& inputs)
      : graph_(graph), capture_(capture), inputs_(inputs) {
    for (int i = 0; i < std::ssize(inputs.tensors); ++i) {
      inputOf_.try_emplace(&storageOf(inputs.tensors[i]), i);
      tensors_.try_emplace(inputs.tensors[i].unsafeGetTensorImpl(), ~i);
    }
  }

  std::optional<Recording> collect(const Outputs& outputs, std::vector<int64_t>& strays) {
    for (const Graph::Node& node : std::span(graph_.nodes).subspan(capture_.firstNode)) {
      complete_ = true;
      const OpMeta& meta = node.meta();
      recording_.nodes.push_back(&meta);
      for (const OpMeta::Operand* operand = meta.operands.data(); auto [buffer, offset] : graph_.operandsOf(node)) {
        recording_.uses.push_back({slotOf(buffer), offset});
        Slot& slot = recording_.slots[recording_.uses.back().buffer];
        noteView(slot, operand->layout);
        // In a replay, the first use may be what gives the buffer its dtype.
        hasMixedDtypes_ |= slot.input >= 0 && c10::toRealValueType(operand->layout.dtype) != slot.dtype;
        ++operand;
      }
      for (int i = 0; i < std::ssize(meta.results); ++i) recording_.uses.push_back({slotOf(node.firstResult + i)});
      std::ranges::copy(std::span(graph_.scalars).subspan(node.firstScalar, givenScalars(meta)),
                        std::back_inserter(recording_.scalars));
      if (!complete_) strays.push_back(graph_.firstPosition + (&node - graph_.nodes.data()));
    }
    if (!strays.empty()) return std::nullopt;
    for (const at::Tensor& tensor : outputs.tensors) addOutput(tensor);
    recording_.numbers = outputs.numbers;
    if (!complete_ || hasMixedDtypes_ || recording_.nodes.empty()) return std::nullopt;
    return std::move(recording_);
  }

 private:
  int addSlot(Slot slot) {
    if (slot.input >= 0) slot.origin = inputs_.tensors[slot.input].storage_offset();
    recording_.slots.push_back(slot);
    return static_cast<int>(recording_.slots.size() - 1);
  }

  void noteView(Slot& slot, const Layout& layout) const {
    slot.isReinterpreted |= slot.input >= 0 && inputs_.tensors[slot.input].element_size() != layout.itemSize();
  }

  int slotOf(int index) {
    if (auto known = slots_.find(index); known != slots_.end()) return known->second;
    const LazyStorage& buffer = *graph_.buffers[index];
    auto input = inputOf_.find(buffer.storage()._unsafe_get_target());
    bool isInput = input != inputOf_.end();
    // No op makes a tensor with no elements, such as the one that a cache starts from.
    bool isEmpty = !isInput && buffer.input && buffer.bytes == 0 && !buffer.written;
    complete_ &= isInput || ((!buffer.input || isEmpty) && std::cmp_greater_equal(index, capture_.firstBuffer));
    return slots_[index] = addSlot({.input = isInput ? input->second : -1,
                                    .bytes = buffer.bytes,
                                    .dtype = buffer.dtype,
                                    .isEmpty = isEmpty});
  }

  void addOutput(const at::Tensor& tensor) {
    if (!isPlain(tensor) || tensor.device() != inputs_.tensors[0].device()) {
      complete_ = false;
      return;
    }
    Output output{-1, Layout::of(tensor), tensor.storage_offset()};
    auto [same, isNew] = tensors_.try_emplace(tensor.unsafeGetTensorImpl(), recording_.outputs.size());
    if (!isNew) output.sameAs = same->second;
    output.hasOwnVersion = tensor.unsafeGetTensorImpl()->version_counter().unique();
    const LazyStorage* buffer = LazyStorage::of(storageOf(tensor));
    if (buffer != nullptr && buffer->index >= 0) {
      output.slot = slotOf(buffer->index);
      recording_.slots[output.slot].isOutput = true;
      complete_ &= !recording_.slots[output.slot].isEmpty;
    } else if (auto input = inputOf_.find(&storageOf(tensor)); input != inputOf_.end()) {
      output.slot = addSlot({input->second, 0, c10::ScalarType::Undefined});
    } else {
      complete_ &= tensor.storage().nbytes() == 0;
    }
    if (output.slot >= 0) noteView(recording_.slots[output.slot], output.layout);
    recording_.outputs.push_back(std::move(output));
  }

  const Graph& graph_;
  const Capture& capture_;
  const Inputs& inputs_;
  absl::flat_hash_map<const c10::StorageImpl*, int> inputOf_;
  absl::flat_hash_map<const c10::TensorImpl*, int> tensors_;
  absl::flat_hash_map<int, int> slots_;
  Recording recording_;
  bool complete_ = true;
  bool hasMixedDtypes_ = false;
};

std::optional<RegionCache::Key> RegionCache::keyOf(const Inputs& inputs) {
  c10::impl::LocalDispatchKeySet modes = c10::impl::tls_local_dispatch_key_set();
  if (modes.included_.has(c10::DispatchKey::Python)) return std::nullopt;
  c10::Device device = inputs.tensors[0].device();
  Key key{inputs.region, device.index(), static_cast<int64_t>(GlobalOpState::capture(true).bits()),
          static_cast<int64_t>(modes.included_.raw_repr()), static_cast<int64_t>(modes.excluded_.raw_repr())};
  key.insert(key.end(), inputs.numbers.begin(), inputs.numbers.end());
  key.reserve(key.size() + (10 * inputs.tensors.size()));
  absl::flat_hash_map<const c10::StorageImpl*, const at::Tensor*> firstUsers(inputs.tensors.size());
  for (const at::Tensor& tensor : inputs.tensors) {
    if (!isPlain(tensor) || tensor.device() != device) return std::nullopt;
    const c10::StorageImpl& storage = storageOf(tensor);
    const at::Tensor* first = firstUsers.try_emplace(&storage, &tensor).first->second;
    key.insert(key.end(), {first - inputs.tensors.data(), static_cast<int64_t>(storage.nbytes()),
                           tensor.storage_offset() - (inputs.isMovable ? first->storage_offset() : 0), tensor.dim(),
                           (static_cast<int64_t>(tensor.scalar_type()) * 2) + int64_t{tensor.is_inference()}});
    key.insert(key.end(), tensor.sizes().begin(), tensor.sizes().end());
    key.insert(key.end(), tensor.strides().begin(), tensor.strides().end());
  }
  return key;
}

const RegionCache::Recording* RegionCache::find(const Key& key) const {
  auto found = recordings_.find(key);
  return found != recordings_.end() ? &found->second : nullptr;
}

bool RegionCache::canReplay(const Recording& recording, const Inputs& inputs) {
  return std::ranges::all_of(recording.slots, [&](const Slot& slot) BIDE_NEEDS_LOCK {
    if (slot.isReinterpreted && inputs.tensors[slot.input].storage_offset() != slot.origin) return false;
    if (slot.input < 0 || slot.dtype == c10::ScalarType::Undefined) return true;
    c10::StorageImpl& storage = storageOf(inputs.tensors[slot.input]);
    const LazyStorage* buffer = LazyStorage::of(storage);
    return buffer != nullptr ? buffer->index < 0 || buffer->dtype == slot.dtype : LazyStorage::canAdopt(storage);
  });
}

RegionCache::Outputs RegionCache::replay(const Recording& recording, const Inputs& inputs, GraphBuilder& builder,
                                         c10::function_ref<void(int64_t)> onNode) {
  c10::Device device = inputs.tensors[0].device();
  std::vector<LazyStorage*> buffers(recording.slots.size());
  std::vector<c10::Storage> storages(recording.slots.size());
  auto ownBuffer = [&](int index) BIDE_NEEDS_LOCK -> LazyStorage& {
    const Slot& slot = recording.slots[index];
    if (buffers[index] != nullptr) return *buffers[index];
    if (slot.isOutput) storages[index] = emptyStorage(device);
    buffers[index] = slot.isOutput ? &LazyStorage::allocateLazily(*storages[index].unsafeGetStorageImpl(), slot.bytes)
                                   : &LazyStorage::temporary(device.type(), slot.bytes);
    buffers[index]->input = slot.isEmpty;
    return *buffers[index];
  };
  auto shiftOf = [&](const Slot& slot) { return inputs.tensors[slot.input].storage_offset() - slot.origin; };
  const Graph::Operand* use = recording.uses.data();
  std::span<const int64_t> scalars = recording.scalars;
  c10::SmallVector<GraphBuilder::Operand, 8> operands;
  for (const OpMeta* meta : recording.nodes) {
    operands.clear();
    for (size_t i = 0; i < meta->operands.size(); ++i) {
      auto [index, offset] = *use++;
      if (const Slot& slot = recording.slots[index]; slot.input >= 0) {
        operands.push_back({.tensor = &inputs.tensors[slot.input], .offset = offset + shiftOf(slot)});
      } else {
        operands.push_back({.buffer = &ownBuffer(index), .offset = offset});
      }
    }
    GraphBuilder::Outcome outcome = builder.append(
        *meta, operands, scalars.first(givenScalars(*meta)),
        [&] { return at::globalContext().defaultGenerator(device); },
        [&](const OpMeta::Result&) BIDE_NEEDS_LOCK -> LazyStorage& { return ownBuffer(use++->buffer); });
    // The key fixes the inputs' sizes and overlaps, and `canReplay` has seen to their storages.
    TORCH_INTERNAL_ASSERT(outcome.status == GraphBuilder::Status::Appended,
                          "bide could not replay aten::", meta->op->name);
    scalars = scalars.subspan(givenScalars(*meta));
    onNode(outcome.inputBytes);
  }

  count(Metric::ReplayedOps, std::ssize(recording.nodes));
  Outputs outputs{.numbers = recording.numbers};
  absl::flat_hash_map<int, size_t> firstOutputs(recording.outputs.size());
  for (const auto& [index, layout, offset, sameAs, hasOwnVersion] : recording.outputs) {
    if (sameAs) {
      outputs.tensors.push_back(*sameAs < 0 ? inputs.tensors[~*sameAs] : at::Tensor(outputs.tensors[*sameAs]));
    } else if (index < 0 || recording.slots[index].input < 0) {
      const at::Tensor& made =
          outputs.tensors.emplace_back(tensorOver(index < 0 ? emptyStorage(device) : storages[index], layout, offset));
      if (hasOwnVersion) continue;
      auto [first, isFirst] = firstOutputs.try_emplace(index, outputs.tensors.size() - 1);
      if (!isFirst && index >= 0) shareVersion(outputs.tensors[first->second], made);
    } else {
      const at::Tensor& base = inputs.tensors[recording.slots[index].input];
      shareVersion(base, outputs.tensors.emplace_back(
                             tensorOver(base.storage(), layout, offset + shiftOf(recording.slots[index]))));
    }
  }
  return outputs;
}

void RegionCache::beginCapture(Key key, const Graph& graph, bool keepsCuts) {
  capture_ = {std::move(key), std::this_thread::get_id(), graph.nodes.size(), graph.buffers.size(), keepsCuts};
}

std::vector<int64_t> RegionCache::finishCapture(const Graph& graph, const Inputs& inputs, const Outputs* outputs) {
  std::vector<int64_t> strays;
  std::optional<Capture> capture = std::exchange(capture_, {});
  if (!capture || outputs == nullptr || capture->thread != std::this_thread::get_id()) return strays;
  std::optional<Recording> recording = Collector(graph, *capture, inputs).collect(*outputs, strays);
  if (!recording) return strays;
  if (storedUses_ > kMaxStoredUses) forget();
  storedUses_ += recording->uses.size() + capture->key.size();
  recordings_.insert_or_assign(std::move(capture->key), std::move(*recording));
  return strays;
}

void RegionCache::noteRecordedOp() {
  if (capture_ && capture_->thread != std::this_thread::get_id()) abortCapture();
}

void RegionCache::noteFlush(const Graph& graph) {
  if (isUnderWay(graph)) abortCapture();
  if (capture_) capture_->firstNode = capture_->firstBuffer = 0;
}

void RegionCache::forget() {
  recordings_.clear();
  storedUses_ = 0;
}

}  // namespace bide
