// The vocabulary in which schedules are written.
#ifndef ATTNC_LOWERING_SCHEDULE_BUILDER_KERNELBUILDER_H
#define ATTNC_LOWERING_SCHEDULE_BUILDER_KERNELBUILDER_H

#include "dialect/Expr.h"
#include "lowering/schedule/builder/Host.h"
#include "lowering/target/Target.h"
#include "runtime/Bundle.h"

namespace attnc {

/// Kernels that are built in `module` from now on may use these.
void allowInstructions(ModuleOp module, Instructions instructions);

/// A block's computing warpgroups, and the tile of pairs that each has.
struct WarpgroupShape {
  int64_t warpgroups, warps, rows, columns;

  /// The next number that each of a warpgroup's threads has an equal share of.
  int64_t evenly(int64_t count) const {
    return llvm::divideCeilSigned(count, warps * tile::kWarpThreads) * warps * tile::kWarpThreads;
  }
};

/// Builds one `tile.kernel`, and beside it the record from which the runtime launches it.
class KernelBuilder : public ImplicitLocOpBuilder {
public:
  KernelBuilder(ModuleOp module, StringRef name, Formulas &host);
  /// `blocks` must be a multiple of the kernel's cluster size.
  Kernel finish(Kernel::Stage stage, const Host &blocks, bool overlapsPrevious);

  Formulas &host;
  tile::KernelOp kernel;

  // Arguments. Each formula is passed once, however often it is asked for.
  Expr arg32(const Host &value) { return argument(Argument::Kind::I32, value.in(host)); }
  Expr arg64(const Host &value) { return argument(Argument::Kind::I64, value.in(host)); }
  Value tensorMap(const TensorMapOf<Host> &map);

  // Structure.
  Value allocate(StringRef title, Type type);
  Value words(StringRef title, int64_t count);
  tile::RoleOp role(StringRef title, int64_t groups, int64_t warps,
                    std::optional<int64_t> registers, function_ref<void(Expr group)> body);
  Expr blockId() { return {*this, tile::BlockIdOp::create(*this)}; }

  // Uniform control flow. The bodies assign to the `carried` variables; null ones are passed over.
  using Carried = ArrayRef<Expr *>;
  void when(const Expr &condition, Carried carried, function_ref<void()> body,
            function_ref<void()> otherwise = nullptr);
  void forRange(const Expr &first, const Expr &end, Carried carried, function_ref<void(Expr)> body,
                int64_t step = 1);
  /// for (;;) { if (!test()) break; body(); }
  void whileLoop(Carried carried, function_ref<Expr()> test, function_ref<void()> body);
  /// The results of one of two branches.
  Exprs choose(const Expr &condition, function_ref<Exprs()> body, function_ref<Exprs()> otherwise);

  // Values.
  Expr i32(const Expr &value) { return value.materialized(*this, getI32Type()); }
  Expr i64(const Expr &value) { return value.materialized(*this, getI64Type()); }
  Expr f32(const Expr &value) { return value.materialized(*this, getF32Type()); }
  Expr boolean(const Expr &value) { return value.materialized(*this, getI1Type()); }
  /// For the role that is being built.
  tile::Layout mmaLayout() {
    return getAttr<tile::MmaLayoutAttr>(groupThreads / tile::kWarpThreads);
  }
  tile::Layout lanesLayout() {
    return getAttr<tile::LanesLayoutAttr>(groupThreads / tile::kWarpThreads);
  }
  Expr splat(const Expr &scalar, int64_t rows, int64_t columns);
  Expr iota(tile::Index index, int64_t size, tile::Layout layout);
  /// 0, 1, ... across a group's threads.
  Expr lanes(int64_t count = tile::kWarpThreads);
  /// At least `count` of them, and a whole number for each thread.
  Expr lanesFor(int64_t count) {
    return lanes(llvm::divideCeilSigned(count, groupThreads) * groupThreads);
  }
  int64_t threads() const { return groupThreads; }
  Expr rows(int64_t count) { return iota(tile::Index::Row, count, mmaLayout()); }
  Expr columns(int64_t count) {
    return iota(tile::Index::ThreadColumn, count, mmaLayout()) +
           iota(tile::Index::ColumnStep, count, mmaLayout());
  }
  /// 0 to 31 in each of a group's warps.
  Expr warpLanes() { return lanes(groupThreads) % tile::kWarpThreads; }
  Expr reduce(tile::Combiner combiner, const Expr &tile);
  Expr any(const Expr &tile) { return reduce(tile::Combiner::Or, tile); }
  /// A bit for each lane of the warp in which a condition holds.
  Expr ballot(const Expr &condition);
  Expr reduceRows(tile::Combiner combiner, const Expr &tile, int64_t columns = 1);
  Expr prefixSum(const Expr &tile) { return {*this, tile::PrefixSumOp::create(*this, tile)}; }
  Expr slice(const Expr &tile, int64_t firstColumn, int64_t columns);
  Expr join(ArrayRef<Expr> tiles);
  /// The row of a stage that each address of a `tile.gather_rows` is for, or the number of rows.
  Expr gatheredRows(Value buffer);

  // Memory, for a scalar or for each element of a tile. A load not made gives `otherwise`.
  /// Of the caller's inputs, which no kernel of the call writes.
  Expr loadInput(const Expr &address, const Expr &condition, const Expr &otherwise);
  Expr load(const Expr &address, const Expr &condition, const Expr &otherwise);
  void store(const Expr &value, const Expr &address, const Expr &condition);
  void atomic(tile::Combiner combiner, const Expr &value, const Expr &address,
              const Expr &condition);
  Expr read(Value words, const Expr &index);
  void write(const Expr &value, Value words, const Expr &index);
  /// Without a token, for all of them.
  void awaitCopies(Value token = {}) { tile::AwaitCopiesOp::create(*this, token); }
  void sync(const Expr &id, int64_t warps, bool passing = false);
  /// Of a group's own warps. A schedule has the first 8 named barriers for itself.
  void syncGroup(const Expr &group = 0) { sync(i32(group) + 8, groupThreads / tile::kWarpThreads); }
  /// Lets the next kernel start, and waits for the previous one.
  void joinChain();

  // MMAs.
  struct Stage {
    Value buffer;
    Expr index;
    /// Optional; see `tile.matmul`.
    Expr panel;
  };
  /// `lhs` is a register tile if it has no index.
  Value matmul(const Stage &lhs, const Stage &rhs, bool transposeRhs, Value accumulator = {});
  Expr wait(Value pending) { return {*this, tile::WaitOp::create(*this, pending)}; }

private:
  Kernel record;
  /// Of the role being built.
  int64_t groupThreads = 0;

  Expr argument(Argument::Kind kind, int32_t source);
  Expr loadWith(bool constant, const Expr &address, const Expr &condition, const Expr &otherwise);
};

/// Small kernels give each warp one unit of work.
constexpr int64_t kWarpsPerBlock = 8;
/// Residents that leave such a kernel 64 registers. Left alone, ptxas may spill to stay under
/// fewer.
constexpr int64_t kRoomyResidents = 4;
/// How many of such a kernel's warps fill the GPU.
inline Host residentWarps(Formulas &host) { return host[Quantity::Multiprocessors] * 64; }
/// One lane of a single warp. It gives that lane's element of a tile of i32.
struct Lane {
  KernelBuilder &b;
  Expr index;

  Expr operator()(const Expr &values) const {
    return b.reduce(tile::Combiner::Or, select(equal(b.lanes(), index), values, 0));
  }
};
/// Visits the bits that are set in an i32, from the lowest.
void forBits(KernelBuilder &b, Expr bits, KernelBuilder::Carried carried,
             function_ref<void(const Expr &bit)> visit);
/// Visits the `chosen` lanes in turn.
void forLanes(KernelBuilder &b, const Expr &chosen, KernelBuilder::Carried carried,
              function_ref<void(const Lane &)> visit);

/// A role for such a kernel, which needs ceilDiv(units, kWarpsPerBlock) blocks.
void addWarpRole(KernelBuilder &b, StringRef title, const Host &units,
                 function_ref<void(Expr unit, Expr warp)> body);

} // namespace attnc

#endif
