#include "codegen/import/origins.h"

using namespace mlir;

namespace bide {

void markOrigins(ModuleOp trace) {
  trace.walk([](RunOp op) {
    op->setLoc(NameLoc::get(StringAttr::get(op.getContext(), op.getCallee() + "#" + Twine(op.getNode())), op.getLoc()));
  });
}

Origins originsAt(Location location) {
  auto named = dyn_cast<NameLoc>(location);
  auto [name, number] = named ? named.getName().getValue().rsplit('#') : std::pair<StringRef, StringRef>();
  int64_t node = 0;
  return number.getAsInteger(10, node) ? Origins() : Origins{{node, name}};
}

Origins originsOf(Operation* op) {
  auto kernel = dyn_cast<KernelOp>(op);
  if (!kernel) return originsAt(op->getLoc());
  Origins origins;
  for (Operation& inner : *kernel.getBody()) {
    // Ops share their constants and loads, which keep the location of whichever came first.
    if (!isa<arith::ConstantOp, LoadOp>(inner)) origins.merge(originsAt(inner.getLoc()));
  }
  return origins;
}

}  // namespace bide
