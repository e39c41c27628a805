#include "tracer/ops/op_info.h"

#include <absl/container/flat_hash_set.h>
#include <absl/strings/str_split.h>
#include <fnmatch.h>

#include "codegen/interface.h"

namespace bide {
namespace {

/// Base names of ops, or patterns for them, separated by spaces.
class BaseNames {
 public:
  explicit BaseNames(const char* words) {
    for (const std::string& word : std::vector<std::string>(absl::StrSplit(words, ' '))) {
      if (word.find('*') == std::string::npos) {
        names_.insert(word);
      } else {
        patterns_.push_back(word);
      }
    }
  }

  bool contains(const std::string& baseName) const {
    auto matches = [&](const std::string& pattern) { return fnmatch(pattern.c_str(), baseName.c_str(), 0) == 0; };
    return names_.contains(baseName) || std::ranges::any_of(patterns_, matches);
  }

 private:
  absl::flat_hash_set<std::string> names_;
  std::vector<std::string> patterns_;
};

struct Table {
  BaseNames library{
      "mm addmm bmm baddbmm addbmm mv addmv _addmm_activation _int_mm convolution convolution_backward "
      "_scaled_dot_product_flash_attention* _scaled_dot_product_efficient_attention* "
      "_scaled_dot_product_cudnn_attention* replicate replicate_backward _grouped_mm _scaled_mm* _scaled_grouped_mm* "
      "_fft_* mkldnn_rnn_layer* _cudnn_rnn _cudnn_rnn_backward"};
  BaseNames recurrent{"_cudnn_rnn _cudnn_rnn_backward"};
  /// Their errors or their results' shapes depend on values, though no tag says so.
  BaseNames readValues{
      "cholesky* _cholesky_solve_helper *linalg_eig* _linalg_svd linalg_pinv linalg_ldl_solve linalg_lu_solve "
      "lu_unpack "
      "triangular_solve max_unpool* put masked_scatter* multi_margin_loss* multilabel_margin_loss* *segment_reduce* "
      "*histogram* embedding_renorm _unique _fused_moving_avg_obs_fq_helper _convert_indices_* _functional_* "
      "_efficient_attention_backward _flash_attention_backward _ctc_loss_backward"};
  /// They need their operands' own storages, or are for other kinds of tensor or device.
  BaseNames needStorage{
      "as_strided_scatter _lazy_clone _pin_memory _pack_padded_sequence _cudnn_* *sparse* *nested* *jagged* *quantize* "
      "_cslt_* _spdiags sspaddmm to_mkldnn miopen_* *_overrideable _test_* _foobar"};
  BaseNames communicating{"*c10d*::* symm_mem::* _dtensor::*"};
  /// Of the random ops that make a new tensor. The others check their parameters' values, or only call in-place ones.
  BaseNames randomResults{"native_dropout multinomial"};
  /// cuFFT keeps its plans in a cache that can drop them, grouped matmuls may read their offsets on the host, and the
  /// rest upload lists of numbers.
  BaseNames uncapturable{"_fft_* _grouped_mm _scaled_grouped_mm* _cudnn_rnn* _chunk_cat split_with_sizes_copy"};
  /// Of the eager kernels that have no rule.
  BaseNames capturable{
      "sort _logcumsumexp renorm logspace _upsample_* adaptive_* avg_pool3d* max_pool3d_with_indices "
      "grid_sampler_2d* grid_sampler_3d* special_* lgamma digamma polygamma erfinv i0 igamma igammac gcd lcm nextafter "
      "frexp _cdist_* _pdist_* _weight_norm_interface* _thnn_fused_* _fused_adam _fused_adamw _fused_sgd "
      "_foreach_lgamma max_pool3d_with_indices_backward"};
  /// Composites that reach memory only through other ops, and ops that touch no elements.
  BaseNames transparent{
      "_unsafe_view unsafe_split* resize resize_as set is_same_size is_set_to _has_same_storage_numel dense_dim "
      "sparse_dim is_coalesced is_pinned _fused_sdp_choice _assert_scalar _assert_tensor_metadata sym_* lift "
      "empty_like zeros_like ones_like full_like rand_like randn_like randint_like new_* zeros ones full rand randn "
      "randint _new_zeros_with_same_feature_meta embedding stack rot90 block_diag constant_pad_nd "
      "diag_embed select_backward slice_backward diagonal_backward select_scatter slice_scatter diagonal_scatter "
      "_reshape_copy "
      "logsumexp logcumsumexp _safe_softmax softmax log_softmax linear celu deg2rad rad2deg ldexp mvlgamma dist "
      "_euclidean_dist _trilinear binary_cross_entropy_with_logits soft_margin_loss* rrelu_with_noise_backward "
      "_unsafe_index _unsafe_index_put _unsafe_masked_index* _is_all_true _is_any_true allclose "
      "_batch_norm_no_update _native_batch_norm_legit_no_training affine_grid_generator bernoulli"};
  /// Of those, the ones whose backend kernels are as harmless as their composite ones.
  BaseNames transparentKernels{"resize set is_set_to _fused_sdp_choice _use_*_ctc_loss"};
  BaseNames hostReaders{
      "tensor_split ctc_loss _use_*_ctc_loss _pad_packed_sequence _pack_padded_sequence_backward lstm gru rnn_tanh "
      "rnn_relu _nested_view_from_buffer _nested_view_from_jagged _validate_sparse_* sparse_*_tensor "
      "_sparse_*_tensor_unsafe _sparse_coo_tensor_with_dims_and_tensors fbgemm_* choose_qparams_optimized "
      "_sobol_engine_* _rowwise_prune _saturate_weight_to_fp16 max_pool1d kaiser_window "
      "_grid_sampler_2d_cpu_fallback_backward"};
  BaseNames computesNothing{"_local_scalar_dense record_stream _pin_memory _assert_async _linalg_check_errors _print"};
  BaseNames indexing{
      "index index_select gather take index_fill nll_loss* valid_bins valid_repeats _embedding_bag "
      "_embedding_bag_forward_only binary_cross_entropy"};
  BaseNames scattering{
      "scatter scatter_add scatter_reduce index_put _index_put_impl index_add index_copy index_reduce "
      "embedding_dense_backward _embedding_bag_backward _embedding_bag_dense_backward"};
  BaseNames elementwise{"_foreach_* _fused_* copy fill masked_fill where"};
  /// With the elementwise ops.
  BaseNames anySizes{
      "mm addmm bmm baddbmm mv addmv dot _scaled_dot_product_flash_attention_for_cpu* cat zero flip tril triu sort "
      "sum nansum mean prod amax amin aminmax max min argmax argmin any all count_nonzero var std var_mean std_mean "
      "norm linalg_vector_norm cumsum cumprod _softmax* _log_softmax* native_layer_norm* _fused_rms_norm* "
      "native_batch_norm* _native_batch_norm_legit nll_loss* mse_loss* huber_loss* smooth_l1_loss* index index_select "
      "gather scatter scatter_add index_put _index_put_impl index_add index_copy index_fill embedding_dense_backward "
      "replicate replicate_backward valid_bins valid_repeats histc floor_divide elu_backward hard* leaky_relu* "
      "scatter_reduce index_reduce binary_cross_entropy* mish_backward softplus_backward softshrink_backward"};
  BaseNames sizeArguments{
      "normalized_shape N C HxW max_q max_k input_size input_sizes output_size num_weights last_dim_size"};
  /// On CUDA, their eager kernels call CUB for long rows.
  BaseNames cub{"sort cumsum cumprod"};
  BaseNames dividing{"div floor_divide fmod remainder _foreach_div"};
  BaseNames clamping{"clamp* hardtanh* threshold* _foreach_clamp* _foreach_maximum _foreach_minimum logit*"};
  /// They do not write their arguments, but take hold of their memory.
  BaseNames sharing{"_lazy_clone"};
  BaseNames normalizing{"_softmax* _log_softmax* native_layer_norm_backward _fused_rms_norm_backward"};
  BaseNames hiddenStatistics{"native_batch_norm cudnn_batch_norm batch_norm_gather_stats* batch_norm_update_stats"};
  /// Their numbers choose an algorithm, or errors depend on them.
  BaseNames constantNumbers{"arange histc softshrink leaky_relu_backward elu_backward var std var_mean std_mean"};
  BaseNames powers{"pow _foreach_pow norm linalg_vector_norm _foreach_norm"};
  BaseNames changingFloats{"_fused_adam _fused_adamw _fused_sgd native_batch_norm cudnn_batch_norm"};
};

const Table& table() {
  static const auto* const kTable = new Table;
  return *kTable;
}

bool isAten(const c10::OperatorHandle& op) { return op.operator_name().name.starts_with("aten::"); }

bool isForeign(const c10::OperatorHandle& op) { return !isAten(op) && !op.operator_name().name.starts_with("bide::"); }

/// A foreign op keeps its own, so that no rule or list mistakes it for ATen's.
std::string withoutNamespace(const c10::OperatorHandle& op, const std::string& name) {
  return isForeign(op) ? name : name.substr(name.rfind(':') + 1);
}

std::string baseNameOf(const c10::OperatorHandle& op) {
  std::string name = withoutNamespace(op, op.operator_name().name);
  if (name.ends_with('_') && !name.ends_with("__")) name.pop_back();
  return name;
}

bool hasDenseKernel(const c10::OperatorHandle& op) {
  return op.hasKernelForDispatchKey(c10::DispatchKey::CPU) || op.hasKernelForDispatchKey(c10::DispatchKey::CUDA);
}

bool holds(const c10::TypePtr& type, c10::TypeKind kind) {
  return type->kind() == kind ||
         std::ranges::any_of(type->containedTypes(), [&](const auto& inner) { return holds(inner, kind); });
}

NumberUse numberUse(const OpInfo& op, const c10::Argument& argument) {
  if (op.foreign) return NumberUse::Constant;
  if (table().sizeArguments.contains(argument.name())) return NumberUse::Size;
  if (op.takesLengths && argument.name().ends_with("_lengths")) return NumberUse::RunTime;
  if (op.baseName == "arange" && argument.name() == "end") return NumberUse::Size;
  if (op.baseName == "arange" && argument.name() == "start") return NumberUse::SizeAndRunTime;
  if (holds(argument.type(), c10::TypeKind::FloatType)) {
    bool changes = table().changingFloats.contains(op.baseName) && !argument.name().starts_with("eps");
    return changes ? NumberUse::RunTime : NumberUse::Constant;
  }
  if (!holds(argument.type(), c10::TypeKind::NumberType) || table().constantNumbers.contains(op.baseName) ||
      op.alwaysFallsBack) {
    return NumberUse::Constant;
  }
  if (table().powers.contains(op.baseName) && argument.name() != "self") return NumberUse::ConstantIfRound;
  return argument.name() == "alpha" || argument.name() == "beta" ? NumberUse::ConstantIfOne : NumberUse::RunTime;
}

bool isWrittenUnannounced(const std::string& baseName, const std::string& argument) {
  if (baseName == "_cudnn_rnn") return argument == "dropout_state";
  if (baseName == "_cudnn_rnn_backward") return argument == "reserve";
  return table().sharing.contains(baseName) ||
         (argument.starts_with("running_") && table().hiddenStatistics.contains(baseName));
}

bool returnsView(const c10::FunctionSchema& schema) {
  return std::ranges::any_of(schema.returns(), [](const c10::Argument& result) {
    return result.alias_info() != nullptr && !result.alias_info()->isWrite();
  });
}

/// Whether all that an op does is to compute tensors whose shapes follow from those of its arguments.
bool onlyComputesTensors(const c10::OperatorHandle& op, const std::string& baseName) {
  const c10::FunctionSchema& schema = op.schema();
  auto isTensor = [](const c10::Argument& result) { return holds(result.type(), c10::TypeKind::TensorType); };
  return std::ranges::all_of(schema.returns(), isTensor) && (!schema.returns().empty() || schema.is_mutable()) &&
         !op.hasTag(at::Tag::dynamic_output_shape) && !op.hasTag(at::Tag::data_dependent_output) &&
         !table().computesNothing.contains(baseName) && !table().readValues.contains(baseName) &&
         !table().needStorage.contains(baseName);
}

}  // namespace

OpInfo::OpInfo(const c10::OperatorHandle& handle)
    : handle(handle),
      name(withoutNamespace(handle, c10::toString(handle.operator_name()))),
      baseName(baseNameOf(handle)),
      foreign(isForeign(handle)),
      collective(name.starts_with("c10d::")),
      wrapsCollective(name.starts_with("_c10d_functional::")),
      standsForCollective(name == "collective") {
  if (foreign) {
    auto isGenerator = [](const c10::Argument& argument) {
      return holds(argument.type(), c10::TypeKind::GeneratorType);
    };
    alwaysFallsBack = true;
    capturable = false;
    deferrable = onlyComputesTensors(handle, baseName) && !returnsView(handle.schema()) &&
                 !table().communicating.contains(baseName) && !handle.hasTag(at::Tag::nondeterministic_seeded) &&
                 std::ranges::none_of(handle.schema().arguments(), isGenerator);
  } else {
    library = table().library.contains(baseName);
    convolves = library && baseName.starts_with("convolution");
    alwaysFallsBack = !library && !compiler::hasRule(name);
    recurs = table().recurrent.contains(baseName);
    takesLengths = name == "_ctc_loss" || name == "_ctc_loss_backward";
    deferrable =
        !alwaysFallsBack || takesLengths || name == "_cudnn_ctc_loss.Tensor" || onlyComputesTensors(handle, baseName);
    capturable = alwaysFallsBack ? table().capturable.contains(baseName) : !table().uncapturable.contains(baseName);
    checksErrors = handle.schema().argumentIndexWithName("check_errors");
    elementwise = handle.hasTag(at::Tag::pointwise) || table().elementwise.contains(baseName);
    random = handle.hasTag(at::Tag::nondeterministic_seeded) && !baseName.ends_with("_for_cpu");
    if (random && !library && !table().randomResults.contains(baseName))
      deferrable &= handle.operator_name().name.ends_with('_');
    takesAnySizes = !random && (elementwise || table().anySizes.contains(baseName));
    usesCub = table().cub.contains(baseName);
    scatters = table().scattering.contains(baseName);
    indexes = scatters || table().indexing.contains(baseName);
    divides = table().dividing.contains(baseName);
    normalizes = table().normalizing.contains(baseName);
    clamps = table().clamping.contains(baseName);
    readsValue = baseName == "_local_scalar_dense";
    if (baseName == "valid_bins") badIndexMessage = kBadBins;
    if (baseName == "valid_repeats") badIndexMessage = kBadRepeats;
    raisesRuntimeError = baseName == "binary_cross_entropy";
    if (raisesRuntimeError) badIndexMessage = kBadProbabilities;
  }
  if (library) {
    counter = &counterOf(Metric::LibraryCalls);
  } else if (!table().computesNothing.contains(baseName)) {
    counter = &fallbackCounter(handle.operator_name().name);
  }
  for (const c10::Argument& argument : handle.schema().arguments()) {
    bool written = argument.alias_info() != nullptr && argument.alias_info()->isWrite();
    written |= isWrittenUnannounced(baseName, argument.name());
    if (holds(argument.type(), c10::TypeKind::GeneratorType)) generator = arguments.size();
    arguments.push_back({written, deferrable ? numberUse(*this, argument) : NumberUse::Constant});
  }
}

bool isTransparent(const c10::OperatorHandle& op) {
  const std::string& name = op.operator_name().name;
  if (!isAten(op)) return name.starts_with("bide_regions::") || name == "bide::check_bins";
  if (returnsView(op.schema()) || op.hasTag(at::Tag::inplace_view)) return true;
  std::string baseName = baseNameOf(op);
  if (hasDenseKernel(op)) return table().transparentKernels.contains(baseName);
  return op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) || op.hasTag(at::Tag::generated) ||
         op.hasTag(at::Tag::view_copy) || table().transparent.contains(baseName);
}

std::map<std::string, const char*> deferredOps() {
  std::map<std::string, const char*> kinds;
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    std::optional<c10::OperatorHandle> handle = dispatcher.findSchema(name);
    if (!handle || isTransparent(*handle) || readsHostMemory(*handle)) continue;
    if (std::ranges::none_of(handle->schema().arguments(), [](const c10::Argument& argument) {
          return holds(argument.type(), c10::TypeKind::TensorType);
        }))
      continue;
    OpInfo op(*handle);
    const char* unlessLibrary = op.alwaysFallsBack ? "eager" : "generated";
    if (op.deferrable && !op.foreign && !op.standsForCollective)
      kinds[op.baseName] = op.library ? "library" : unlessLibrary;
  }
  return kinds;
}

bool readsHostMemory(const c10::OperatorHandle& op) {
  if (!isAten(op) || !table().hostReaders.contains(baseNameOf(op))) return false;
  if (baseNameOf(op).ends_with("ctc_loss")) return op.operator_name().overload_name == "Tensor";
  static const absl::flat_hash_set<std::string> kHarmlessOverloads{"input", "sections", "indices"};
  return !kHarmlessOverloads.contains(op.operator_name().overload_name) || baseNameOf(op) == "sparse_coo_tensor";
}

}  // namespace bide
