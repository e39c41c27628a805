#include "codegen/emitters/sliding_window.h"

#include <set>

#include "passes/kernel_body.h"

using namespace mlir;

namespace bide {
namespace {

/// Smaller ones do well in the usual schedules.
constexpr int64_t kMinWindow = 8;
constexpr int64_t kMaxRows = 8;
constexpr size_t kMaxLoads = 112;

/// What is left of a mask at `position`, without the tests that cannot fail there.
void addConditions(Value mask, const Ranges& ranges, ExprRange position, Exprs& exprs) {
  if (!mask) return;
  if (auto both = mask.getDefiningOp<arith::AndIOp>()) {
    for (Value operand : both->getOperands()) addConditions(operand, ranges, position, exprs);
  } else if (auto test = mask.getDefiningOp<InRangeOp>()) {
    Exprs moved = ranges.substitute(test.getIndex(), position);
    if (!ranges.isWithin(moved[0], moved[1])) exprs.push_back(moved[0]);
  }
}

/// The different loads that a band of `rows` rows makes. A load is shared only if its mask is the same too.
size_t countLoads(const KernelAnalysis& analysis, ArrayRef<LoadOp> loads, int64_t rows) {
  Ranges ranges({Ranges().div(analysis.rows, rows), analysis.columns});
  std::set<size_t> distinct;
  for (int64_t row = 0; row < rows; ++row) {
    Exprs position{Expr::dim(0) * rows + row, Expr::dim(1)};
    for (LoadOp load : loads) {
      Exprs exprs = ranges.substitute(load.getAddress(), position);
      addConditions(load.getMask(), ranges, position, exprs);
      distinct.insert(llvm::hash_combine(cast<BlockArgument>(load.getBuffer()).getArgNumber(), ExprRange(exprs)));
    }
  }
  return distinct.size();
}

}  // namespace

std::optional<SlidingWindow> findSlidingWindow(const KernelAnalysis& analysis) {
  SmallVector<LoadOp> loads;
  DenseMap<Value, int64_t> wholeRowsRead;
  SlidingWindow window;
  for (Operation& op : *analysis.kernel.getBody()) {
    if (!indexOperands(&op).empty()) return std::nullopt;
    auto load = dyn_cast<LoadOp>(op);
    if (!load || !analysis.variesByColumn(load)) continue;
    loads.push_back(load);
    Expr start = load.getAddress()[0] - Expr::dim(1);
    if (!start.uses(0) || start.uses(1) || !start.exactDiv(analysis.columns)) continue;
    if (int64_t size = ++wholeRowsRead[load.getBuffer()]; size > window.size)
      window = {.size = size, .elementBytes = bytesPerElement(load.getType())};
  }
  if (window.size < kMinWindow) return std::nullopt;
  size_t fewest = loads.size();
  for (int64_t rows = 2; analysis.columnReductions.empty() && rows <= kMaxRows; ++rows) {
    if (!analysis.rows.exactDiv(rows)) continue;
    size_t count = countLoads(analysis, loads, rows);
    if (count > kMaxLoads || count * window.rows >= fewest * rows) continue;
    fewest = count;
    window.rows = rows;
  }
  return window;
}

}  // namespace bide
