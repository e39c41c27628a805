bide_tablegen(passes.td passes.h.inc -gen-pass-decls -name Graph)

target_sources(bide_compiler_objects PRIVATE
  decompose.cpp form_kernels.cpp functionalize.cpp fuse.cpp fusion_groups.cpp kernel_body.cpp layout_analysis.cpp
  materialize.cpp memory_flow.cpp resolve_views.cpp shape_reductions.cpp simplify.cpp update_in_place.cpp
  held_memory.cpp kernel_copier.cpp lower_peak.cpp row_parts.cpp split_temporaries.cpp
  bin_rows.cpp fuse_attention.cpp fuse_matmuls.cpp inliner.cpp products.cpp repeat_norms.cpp short_math.cpp tensor_core_cost.cpp
  decompose/activation.cpp decompose/arithmetic.cpp decompose/attention.cpp decompose/complex.cpp
  decompose/convolution.cpp decompose/depthwise.cpp decompose/float8.cpp decompose/foreach.cpp decompose/indexing.cpp
  decompose/loss.cpp decompose/math.cpp decompose/matmul.cpp decompose/norm.cpp decompose/order.cpp decompose/pooling.cpp
  decompose/random.cpp decompose/reduction.cpp decompose/reinterpret.cpp decompose/resample.cpp decompose/rule.cpp
  decompose/shape.cpp decompose/tensor.cpp decompose/windows.cpp)
