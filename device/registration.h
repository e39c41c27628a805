// The parts of `install`.
#pragma once

namespace bide::device {

void registerAllocator();
void registerForwarding();
void registerComposites();
void registerAutocast();

}  // namespace bide::device
