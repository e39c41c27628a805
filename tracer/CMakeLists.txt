target_sources(bide_torch PRIVATE
  buffer.cpp check.cpp cuts.cpp dump.cpp executor.cpp factories.cpp graph.cpp index_guard.cpp intercept.cpp interpret.cpp invocation.cpp
  journal.cpp language.cpp launcher.cpp late_errors.cpp lookahead.cpp offsets.cpp op_table.cpp overlap.cpp program_cache.cpp
  registration.cpp scope.cpp signature.cpp stray_reads.cpp to_trace.cpp tracer.cpp trie.cpp)
