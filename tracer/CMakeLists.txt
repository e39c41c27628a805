target_sources(bide_torch PRIVATE
  scope.cpp
  autograd/backward_graph.cpp autograd/backward_replay.cpp autograd/checkpoints.cpp autograd/engine_bridge.cpp
  cache/background_compile.cpp cache/compile_budget.cpp cache/compile_policy.cpp cache/program_cache.cpp
  cache/recompile_limit.cpp cache/specialization_table.cpp cache/symbolic_offsets.cpp cache/symbolic_sizes.cpp
  cache/to_trace.cpp
  dispatch/collectives.cpp dispatch/custom_ops.cpp
  dispatch/decompose_bins.cpp dispatch/decompose_convolution.cpp dispatch/decompose_sequences.cpp
  dispatch/decompositions.cpp dispatch/factories.cpp
  dispatch/intercept.cpp dispatch/patch_embedding.cpp dispatch/probe_policy.cpp dispatch/region_ops.cpp
  dispatch/registration.cpp dispatch/sdpa_backend.cpp dispatch/transfer.cpp dispatch/unboxed_kernel.cpp
  execute/deferred_errors.cpp execute/early_launch.cpp execute/executor.cpp execute/recovery.cpp
  execute/host_evaluation.cpp execute/launch_thread.cpp execute/loop_bodies.cpp execute/op_by_op.cpp
  execute/prefix_matcher.cpp execute/run_ahead.cpp execute/self_check.cpp
  graph/graph.cpp graph/graph_builder.cpp graph/guard_page.cpp graph/lazy_storage.cpp graph/storage_hook.cpp
  graph/loops.cpp graph/trie.cpp
  ops/call_key.cpp ops/index_check.cpp ops/kernel_override.cpp ops/op_call.cpp ops/op_info.cpp ops/op_meta.cpp
  ops/op_meta_cache.cpp ops/overlap.cpp ops/shape_pattern.cpp ops/shape_rule.cpp
  record/backward_history.cpp record/collective_order.cpp record/flush_policy.cpp record/region_cache.cpp record/stream_order.cpp
  record/following_streams.cpp record/host_waits.cpp record/tracer.cpp
  script/autograd_nodes.cpp script/call_modes.cpp script/node_pool.cpp script/op_observer.cpp script/op_script.cpp
  script/weight_casts.cpp
  support/event_log.cpp support/frontend.cpp support/lock.cpp support/older_ops.cpp support/settings.cpp
  support/trace_dump.cpp)
