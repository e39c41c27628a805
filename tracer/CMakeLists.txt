target_sources(bide_torch PRIVATE
  attention_choice.cpp backward_graph.cpp backward_pass.cpp backward_stages.cpp bins.cpp buffer.cpp check.cpp
  convolution_parts.cpp cuts.cpp dump.cpp executor.cpp factories.cpp forecast.cpp graph.cpp index_guard.cpp intercept.cpp
  interpret.cpp invocation.cpp journal.cpp language.cpp late_errors.cpp launcher.cpp lookahead.cpp offsets.cpp
  op_table.cpp outline.cpp overlap.cpp program_cache.cpp region_ops.cpp regions.cpp registration.cpp runaway_guard.cpp
  scope.cpp settings.cpp shape_rule.cpp signature.cpp signature_table.cpp sizes.cpp storage_hook.cpp stray_reads.cpp
  decompositions.cpp graph_builder.cpp lock.cpp backward_history.cpp call_key.cpp compile_policy.cpp probe_policy.cpp to_trace.cpp tracer.cpp trie.cpp unboxed_kernel.cpp variant_table.cpp)
