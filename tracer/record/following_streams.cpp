#include "tracer/record/following_streams.h"

#include <algorithm>

#include "runtime/streams.h"

namespace bide {

void FollowingStreams::add(c10::Stream stream, int64_t position) {
  auto found = std::ranges::find(followers_, stream, &Follower::stream);
  if (found == followers_.end()) return followers_.push_back({stream, position});
  found->position = std::max(found->position, position);
}

std::optional<int64_t> FollowingStreams::positionOf(c10::Stream stream) const {
  auto found = std::ranges::find(followers_, stream, &Follower::stream);
  return found != followers_.end() ? std::optional(found->position) : std::nullopt;
}

void FollowingStreams::release(c10::Stream launched) {
  for (const Follower& follower : std::exchange(followers_, {})) orderAfter(launched, follower.stream);
}

}  // namespace bide
