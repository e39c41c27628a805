#include "passes/tensor_core_cost.h"

#include "passes/kernel_body.h"

using namespace mlir;

namespace bide {
namespace {

// Rates are for one processor and one microsecond.
constexpr double kBytesRate = 20'500;
constexpr double kInstructionRate = 175'000;
constexpr double kEpilogueInstructionRate = 120'000;
constexpr double kSweepInstructionRate = 250'000;
constexpr double kLibraryFlopsRate = 6.0e6;
constexpr double kSweepFlopsRate = 2.6e6;
/// A tile multiplies at these rates as if it were this much wider, since its left factor is loaded whatever its width.
constexpr double kWgmmaFlopsRate = 9.2e6;
constexpr double kMmaFlopsRate = 3.9e6;
constexpr int64_t kColumnsOfOverhead = 100;
constexpr double kLaunch = 2.5;

double instructionsOf(Operation* op) {
  if (isa<arith::ConstantOp, arith::BitcastOp, math::AbsFOp, ContractOp, ProjectOp>(op)) return 0;
  if (isa<PhiloxOp>(op)) return 24;
  if (isa<math::Exp2Op>(op)) return 2;
  if (isa<math::ExpOp, math::RsqrtOp, math::SqrtOp, arith::DivFOp>(op)) return 8;
  if (isa<math::FmaOp, math::CopySignOp>(op)) return 1;
  if (isa<math::MathDialect>(op->getDialect()) || isa<arith::RemFOp, arith::DivSIOp, arith::RemSIOp>(op)) return 20;
  return 1;
}

/// Whether each run of lanes is one aligned access, or one element.
bool isWide(Operation* access, ExprRange space, int64_t lanes) {
  Ranges runs({space[0], Ranges().ceilDiv(space[1], lanes), lanes});
  Exprs dims{Expr::dim(0), Expr::dim(1) * lanes + Expr::dim(2)};
  for (size_t i = 0; i < indexOperands(access).size(); ++i) dims.push_back(runs.add(int64_t{1} << 31));
  Expr address = runs.substitute(indexExprs(access)[0], dims);
  Expr first = address - Expr::dim(2);
  return !address.uses(2) || (!first.uses(2) && first.exactDiv(lanes));
}

double rounds(int64_t blocks, int64_t atOnce) { return static_cast<double>(llvm::divideCeilSigned(blocks, atOnce)); }

double flopsOf(const Product& product, int64_t elements) {
  // TF32 has half the rate.
  return static_cast<double>(elements * product.terms() * bytesPerElement(product.dtype()));
}

double factorBytes(const Product& product) {
  return static_cast<double>(product.batch() * (product.rows() + product.columns()) * product.terms() *
                             bytesPerElement(product.dtype()));
}

}  // namespace

ElementWork ElementWork::of(Block& body, ExprRange space, int64_t lanes) {
  constexpr double kNarrowAccess = 24;
  ElementWork work;
  DenseSet<Value> alongRow;
  int64_t positions = product(space).estimate();
  auto isAlongRow = [&](Value value) { return alongRow.contains(value); };
  for (Operation& op : body) {
    bool varies = isa<ContractOp>(op) || llvm::any_of(op.getOperands(), isAlongRow) ||
                  llvm::any_of(indexExprs(&op), [](const Expr& index) { return index.uses(1); });
    if (!varies) continue;
    if (!isa<RowReduceOp>(op)) alongRow.insert_range(op.getResults());
    work.instructions += instructionsOf(&op);
    if (!isa<LoadOp, StoreOp>(op)) continue;
    if (!isWide(&op, space, lanes) || llvm::any_of(indexOperands(&op), isAlongRow)) work.instructions += kNarrowAccess;
    auto buffer = cast<BufferType>(op.getOperand(isa<LoadOp>(op) ? 0 : 1).getType());
    work.bytes += static_cast<double>(std::min(buffer.getSize().estimate(), positions) *
                                      bytesPerElement(buffer.getElementType())) /
                  static_cast<double>(positions);
  }
  return work;
}

bool isClearlyFaster(double generated, double apart) { return generated + kLaunch < 0.97 * apart; }

double libraryTime(const Product& product, const Gpu& gpu) {
  int64_t elements = numelOf(product.result).estimate();
  // sm_100 has faster tensor cores than `mma.sync` can reach.
  double rate = kLibraryFlopsRate * (gpu.architecture / 20 == 5 ? 2 : 1);
  double storing = static_cast<double>(bytesOf(product.result)) / kBytesRate;
  // About a third of the stores do not overlap with products.
  double total =
      std::max((flopsOf(product, elements) / rate) + (storing / 3), (factorBytes(product) / kBytesRate) + storing);
  return kLaunch + (total / static_cast<double>(gpu.processors));
}

double kernelTime(int64_t positions, const ElementWork& work, const Gpu& gpu) {
  return kLaunch + (std::max(work.bytes / kBytesRate, work.instructions / kInstructionRate) *
                    static_cast<double>(positions) / static_cast<double>(gpu.processors));
}

double tiledTime(const Product& product, int64_t tileColumns, const ElementWork& epilogue, const Gpu& gpu) {
  int64_t tiles = product.batch() * llvm::divideCeilSigned(product.rows(), kTileRows) *
                  llvm::divideCeilSigned(product.columns(), tileColumns);
  auto elements = static_cast<double>(kTileRows * tileColumns);
  constexpr double kStagedRate = 30'000;
  // Reading the tile and counting rounds, and one round's latency for each instruction.
  double instructions = epilogue.instructions + 4;
  constexpr double kLatency = 0.04;
  double multiplying = (elements / kStagedRate) + (flopsOf(product, kTileRows * (tileColumns + kColumnsOfOverhead)) /
                                                   (gpu.hasWgmma ? kWgmmaFlopsRate : kMmaFlopsRate));
  double finishing = (instructions * kLatency) +
                     (elements * std::max(instructions / kEpilogueInstructionRate, epilogue.bytes / kBytesRate));
  double moving = ((elements * epilogue.bytes) + (factorBytes(product) / static_cast<double>(tiles))) / kBytesRate;
  double each = std::max({multiplying, finishing, moving});
  return kLaunch + (rounds(tiles, gpu.processors) * each) + std::min(multiplying, finishing);
}

double sweepTime(KernelOp kernel, const Gpu& gpu) {
  constexpr int64_t kLanes = 4;
  constexpr int64_t kOwnedByBlock = 128;
  ElementWork work = ElementWork::of(*kernel.getBody(), kernel.getSpace(), kLanes);
  ContractOp first = *kernel.getBody()->getOps<ContractOp>().begin();
  int64_t owned = first.getLhsLayout().size(1);
  int64_t length = first.getRhsLayout().size(2);
  int64_t terms = 0;
  bool downColumns = false;
  for (ContractOp op : kernel.getBody()->getOps<ContractOp>()) terms += op.getLhsLayout().size(2);
  for (ProjectOp op : kernel.getBody()->getOps<ProjectOp>()) {
    terms += op.getRhsLayout().size(2);
    downColumns = op.getTransposed();
  }
  if (downColumns) std::swap(owned, length);
  // Going down, a thread loads each row's statistics anew, and transposes what it projects.
  double instructions = work.instructions + (downColumns ? 24 : 8);
  double each = std::max((instructions / kSweepInstructionRate) + (2 * static_cast<double>(terms) / kSweepFlopsRate),
                         work.bytes / kBytesRate);
  constexpr double kStartOfBlock = 1.5;
  int64_t blocks = first.getLhsLayout().size(0) * llvm::divideCeilSigned(owned, kOwnedByBlock);
  return kLaunch +
         (rounds(blocks, gpu.processors) * (kStartOfBlock + (each * static_cast<double>(kOwnedByBlock * length))));
}

}  // namespace bide
