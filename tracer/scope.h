// The tracer as a language binding sees it: this header, and those that it includes. These take the lock themselves.
#pragma once

#include <c10/core/TensorImpl.h>

#include "runtime/base/host_pool.h"
#include "runtime/base/metrics.h"
#include "runtime/base/simulated_streams.h"
#include "runtime/base/thread_mode.h"
#include "tracer/autograd/backward_replay.h"
#include "tracer/autograd/engine_bridge.h"
#include "tracer/graph/lazy_storage.h"
#include "tracer/ops/op_info.h"
#include "tracer/script/op_observer.h"
#include "tracer/support/event_log.h"
#include "tracer/support/settings.h"

namespace bide {

/// The scope that was opened last, on any thread, decides. Returns what `closeScope` takes.
int64_t openScope(Settings settings);
/// Launches what is pending, and raises the errors that it has left.
void closeScope(int64_t scope);

bool inScope();
/// Whether the latest graph was a GPU's.
bool lastRanOnGpu();
/// Whether any device's ops are deferred. It takes no lock.
bool isDeferring();
/// Whether a module that this thread calls now may be replayed. It takes no lock.
Policy skipsPython();
/// Unlike the metric, it is never reset.
int64_t opsRecordedInAll();

/// Launches what is pending. `wait` also waits for it, and raises what its index checks have found.
void sync(bool wait, const char* reason);
/// Forgets which ops and graphs have been seen. Compiled programs stay.
void forgetGraphs();
/// Waits for those in the background.
void awaitCompiles();
/// While a CUDA graph is being captured or a memory pool is in use, all ops run eagerly. The calls may nest.
void setSuspended(bool suspended);

/// Launches the pending graph if it holds a collective.
void launchCollectives();

/// Says whether any process group is gathering collectives into one.
void setCoalescing(bool isCoalescing);

/// See `Tracer::postponeEvent` and `Tracer::followPendingOps`.
std::optional<int64_t> postponeEvent(c10::Stream stream);
bool followPendingOps(c10::Stream stream, int64_t position);

/// Says that this thread is about to change its current stream, and that its events have been guarded.
void beforeStreamChange();

/// Raises what this thread's ops have yet to raise, and waits for no more than their checks.
void raiseOwnErrors(const char* reason);

/// For code that is about to change state that cannot be deferred, such as an optimizer's step counts.
struct PendingWork {
  /// As `FrontendHooks::onLateError` counts.
  int64_t position;
  /// See `Tracer::unprovenBytes`.
  int64_t unprovenBytes;
  c10::Device device;
};
/// Nothing if this thread's ops are not being deferred.
std::optional<PendingWork> describePendingWork();

/// For code that is about to reach the memory by a way that has no hook. `keepsPointer` if it keeps the pointer.
void materialize(c10::TensorImpl& tensor, bool keepsPointer, const char* reason);
void materialize(c10::StorageImpl& storage, bool keepsPointer, const char* reason);

/// See `Tracer::resizeLazily`.
bool resizeLazily(c10::StorageImpl& storage, int64_t bytes);

/// See `markAsPrivateFile`.
void notePrivateFile(c10::StorageImpl& storage);
/// See `markAsOwned` and `markAsLent`.
void noteOwned(const at::Tensor& tensor);
void noteLent(const at::Tensor& borrower);

/// Flushes, and keeps the lock until `afterFork`.
void beforeFork() ABSL_NO_THREAD_SAFETY_ANALYSIS;
/// The child starts outside any scope.
void afterFork(bool inChild) ABSL_NO_THREAD_SAFETY_ANALYSIS;

bool supportsCuda();

}  // namespace bide
