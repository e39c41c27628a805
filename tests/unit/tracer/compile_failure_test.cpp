// A graph that cannot be compiled still gives its results.
#include <absl/strings/match.h>

#include <filesystem>

#include "tests/unit/tracer/recording.h"
#include "tracer/execute/executor.h"

namespace bide {
namespace {

class CompileFailure : public Recording, public c10::WarningHandler {
 protected:
  void process(const c10::Warning& warning) override { warnings.push_back(warning.msg()); }

  std::vector<std::string> warnings;
};

TEST_F(CompileFailure, RunsOpByOpAndWarnsOnceWithASavedGraph) {
  c10::WarningUtils::WarningHandlerGuard collect(this);
  Executor executor;
  DeferredErrors errors;
  clearEventLog();
  for (int64_t elements : {4, 4, 1}) {
    at::Tensor result = negate(at::ones({elements}));
    // The compiler refuses a view of bools as numbers, and the eager kernel looks only at the view.
    graph().buffers[0]->dtype = c10::kBool;
    {
      TracerLock lock;
      executor.execute(graph(), {.policy = Policy::Always}, {"a test"}, errors);
    }
    discard();
    EXPECT_EQ(result.sum().item<float>(), -elements);
  }
  EXPECT_TRUE(errors.empty());

  std::map<EventKind, int64_t> events;
  for (const EventLogEntry& entry : readEventLog()) events[entry.kind] += entry.count;
  EXPECT_EQ(events[EventKind::Compile], 2) << "a graph that has failed is not tried again";
  EXPECT_EQ(events[EventKind::Fallback], 3);
  ASSERT_EQ(warnings.size(), 1U);
  EXPECT_TRUE(absl::StrContains(warnings[0], "could not compile a graph")) << warnings[0];
  std::filesystem::path saved = warnings[0].substr(warnings[0].rfind(' ') + 1);
  EXPECT_GT(std::filesystem::file_size(saved), 0U);
  std::filesystem::remove(saved);
  std::filesystem::remove(saved.parent_path());
}

}  // namespace
}  // namespace bide
