// The work of Repair.h after a tiny kernel. That has seen all its results in registers, so each of
// its warps leaves a word that says whether any was not finite, and no result is read again.
#ifndef ATTNC_LOWERING_SCHEDULE_TINY_TINYREPAIR_H
#define ATTNC_LOWERING_SCHEDULE_TINY_TINYREPAIR_H

#include "lowering/schedule/guards/Repair.h"
#include "lowering/schedule/tiny/TinyBlock.h"

namespace attnc {

class TinyRepair {
public:
  TinyRepair(const Program &program, const TinyConfig &config, const Faults &faults, Host heads,
             Formulas &host, Regions &workspace);

  /// `isSpoilt`, or whether these rows of results show it too.
  Expr inspect(KernelBuilder &b, const Expr &isSpoilt, const Expr &results,
               const Expr &isReal) const;
  void report(KernelBuilder &b, const TinyBlock &block, const Expr &isSpoilt) const;

  /// One warp's tiles of one block's head.
  struct Unit {
    Sequence sequence;
    Expr head, warp;
  };
  /// Visits a unit's rows along an axis, under each head that they belong to.
  void forRows(KernelBuilder &b, const Unit &unit, attn::Axis axis,
               function_ref<void(const Expr &head, const Expr &row)> visit) const;
  /// A kernel that visits the units of sequences that are longer than their bounds.
  Kernel buildForIncomplete(ModuleOp module, StringRef name,
                            function_ref<void(KernelBuilder &, const Unit &)> visit) const;

  /// As `buildRepairKernel`. It also clears the rows after a packed batch's last sequence.
  Kernel build(ModuleOp module, StringRef name, ArrayRef<RepairedResults> sides,
               function_ref<void(KernelBuilder &, const Sequence &)> onIncomplete) const;

private:
  const Program &program;
  const TinyConfig &config;
  const Faults &faults;
  Formulas &host;
  Host heads, units, blocks, words;

  Unit unitOf(KernelBuilder &b, const Expr &number) const;
  /// Each lane tests a unit, and the warp visits those that pass.
  void forUnits(KernelBuilder &b, const Expr &warp,
                function_ref<Expr(const Unit &, const Expr &number)> test,
                function_ref<void(const Unit &)> visit) const;
  void clearSpareRows(KernelBuilder &b, const Repair &repair, const RepairedResults &side,
                      const Expr &warp) const;
};

} // namespace attnc

#endif
