// Rewrites a `tile.kernel` as the code of one thread.
#ifndef ATTNC_LOWERING_PTX_THREADEMITTER_H
#define ATTNC_LOWERING_PTX_THREADEMITTER_H

#include "lowering/ptx/InlinePtx.h"
#include "lowering/target/Target.h"

namespace attnc {

/// A thread's share of a register tile. Its registers are kept row by row.
struct Fragment {
  explicit Fragment(tile::RegType type);

  int64_t rows, columns;
  /// Wide `mma` tiles of narrow floats keep this many of a row's columns in each i32.
  int64_t perRegister = 1;

  bool isPacked() const { return perRegister > 1; }
  int64_t registersPerRow() const { return columns / perRegister; }
  int64_t registers() const { return rows * registersPerRow(); }
};

inline Exprs pick(ArrayRef<Expr> registers, ArrayRef<int64_t> order) {
  return llvm::map_to_vector<4>(order, [&](int64_t index) { return registers[index]; });
}

/// As MMAs name it.
inline StringRef suffixOf(Type element) {
  return element.isBF16()       ? ".bf16"
         : element.isF16()      ? ".f16"
         : element.isF32()      ? ".f32"
         : element.isInteger(8) ? ".s8"
         : element.isInteger()  ? ".s32"
                                : ".e4m3";
}

/// Two f32 as an i32 of 16-bit floats.
Expr roundToPair(const Expr &low, const Expr &high, Type target);

// Float8.cpp. A scalar of such a type is held as the f32 that is yet to be rounded.
/// An i16, or for four floats an i32. It saturates, and needs `Instructions::E4m3`.
Expr roundToFloat8(ArrayRef<Expr> floats, Type format);
/// The four bytes of an i32, as two i32 of 16-bit floats. With a `scale`, which may be null, each
/// is multiplied in f32 and rounded once. NaN and infinities stay. `hasCvt` is
/// `Instructions::E4m3`.
Exprs widen(const Expr &bytes, Type format, Type target, const Expr &scale, bool hasCvt);

class ThreadEmitter {
public:
  /// Puts an `llvm.func` of the same name before the kernel.
  static void lower(tile::KernelOp kernel);

private:
  explicit ThreadEmitter(tile::KernelOp kernel);

  ImplicitLocOpBuilder b;
  tile::KernelOp kernel;
  tile::SharedLayout shared;
  /// A scalar has one entry, a tile its fragment's registers, an allocation its address.
  DenseMap<Value, Exprs> lowered;
  Block *entry = nullptr;
  Expr thread, lane, warp;
  /// Where shared memory starts, as a matrix descriptor counts.
  Expr sharedUnits;
  // Of the role being lowered.
  int64_t groupWarps = 1;
  Expr warpInRole;

  Expr i32(int64_t value) { return Expr(value).materialized(b, b.getI32Type()); }
  Expr scalar(Value value) const { return lowered.at(value).front(); }
  static Fragment fragmentOf(Type type) { return Fragment(cast<tile::RegType>(type)); }
  Expr warpInGroup() const { return warpInRole % groupWarps; }
  /// Of an `mma` tile, between those that one thread holds.
  int64_t groupRows() const { return groupWarps * tile::kWarpRows; }

  // Structure.cpp
  void emitFunction();
  void emitPrologue();
  void awaitPreviousKernel();
  void emitRoles(ArrayRef<tile::RoleOp> roles, int64_t firstWarp, bool hasRegisters);
  void emitBlock(Block &block);
  void emitControlFlow(Operation *op);
  Exprs emitOp(Operation *op);
  SmallVector<Type> registerTypes(Type type);
  void distribute(ValueRange from, ValueRange registers);

  // Scalars.cpp. In a map each thread acts for itself; elsewhere one acts for the group.
  Expr emitScalar(Operation *op, ArrayRef<Expr> operands, bool inMap);
  Expr emitLoad(tile::LoadOp load, ArrayRef<Expr> operands);
  void emitStore(StringRef instruction, const Expr &value, const Expr &address,
                 const Expr &condition);
  Expr emitTicket(const Expr &address);
  Value sharedPointer(const Expr &address);

  // Maps.cpp
  Exprs emitIota(tile::IotaOp iota);
  void emitMap(tile::MapOp map);
  /// These give each output's elements.
  SmallVector<Exprs> unrollMap(tile::MapOp map, ArrayRef<Exprs> inputs, ArrayRef<int> axes);
  SmallVector<Exprs> rollMap(tile::MapOp map, ArrayRef<Exprs> inputs);
  Exprs elementsOf(Value tile);
  Exprs registersOf(Type type, ArrayRef<Expr> elements);

  // Reductions.cpp
  Exprs emitReduceRows(tile::ReduceRowsOp reduce);
  Expr emitReduce(tile::ReduceOp reduce);
  Expr emitPrefixSum(tile::PrefixSumOp sum);
  Expr shuffle(StringRef mode, const Expr &value, const Expr &lanes);

  // Transfers.cpp
  Expr stageAddress(Value buffer, Value stage) const;
  Expr barrierAddress(Value barriers, Value index) const;
  void arrive(const Expr &barrier, const Expr &condition);
  void emitAwait(tile::AwaitOp await);
  template <typename Op>
  Exprs coordinatesOf(Op op, int64_t panel);
  void emitCopy(tile::CopyOp copy);
  void emitCopyRuns(tile::CopyRunsOp copy);
  void emitPrefetch(tile::PrefetchOp prefetch);
  Exprs emitLoadOperand(tile::LoadOperandOp load);
  Exprs emitLoadTransposed(tile::LoadOperandOp load);
  void emitStoreOperand(tile::StoreOperandOp store);
  /// Visits each four registers of a stage that one `ldmatrix` or `stmatrix` moves.
  void forEachMatrices(Type tile, Value buffer, Value stage,
                       function_ref<void(const Expr &address, ArrayRef<int64_t> registers)> visit);
  Exprs emitLoadRows(tile::LoadRowsOp load);
  void emitStoreRows(tile::StoreRowsOp store);
  void emitAddRows(tile::StoreRowsOp store);
  void syncWarp();

  // Sums.cpp
  /// Visits each run of registers that lie together, with the address of the thread's first
  /// run and the distance from it.
  using VisitSums =
      function_ref<void(const Expr &first, int64_t offset, ArrayRef<int64_t> registers)>;
  void forEachSums(Type tile, const Expr &address, int64_t bandBytes, VisitSums visit);
  Exprs emitLoadSums(tile::LoadSumsOp load);
  void storeSums(StringRef instruction, Value tile, const Expr &address, int64_t bandBytes);
  void emitStoreSums(tile::StoreSumsOp store);
  Expr groupsBlock(Value staging, int64_t bytes) const;
  void emitStageSums(tile::StageSumsOp stage);
  void emitSendSums(tile::SendSumsOp send);

  // MmaSync.cpp
  void emitCopyRows(tile::CopyRowsOp copy);
  void emitGatherRows(tile::GatherRowsOp gather);
  void emitWiden(tile::WidenOp op);
  Exprs emitMma(tile::MmaOp mma);

  // Wgmma.cpp
  Exprs emitMatmul(tile::MatmulOp matmul);
  Exprs emitWait(tile::WaitOp wait);
};

} // namespace attnc

#endif
