// The gradients of learned parameters, summed in 64-bit fixed point so that no order changes them.
//
// The unit must be known before the first term is added. So whatever adds terms first runs once
// only to measure them, and the unit is chosen so that their sum cannot overflow.
#ifndef ATTNC_LOWERING_SCHEDULE_BACKWARD_LEARNEDSUMS_H
#define ATTNC_LOWERING_SCHEDULE_BACKWARD_LEARNEDSUMS_H

#include "lowering/schedule/backward/LearnedReads.h"
#include "lowering/schedule/backward/RowStats.h"

namespace attnc {

/// Runs `store` with the type in which the call wants a parameter's gradient: f32, or the
/// parameter's own if that has 16 bits.
void inGradientType(KernelBuilder &b, const Program &program, int64_t parameter,
                    function_ref<void(Type)> store);

class LearnedSums {
public:
  /// `measurements` bounds how many numbers are passed to `measure` for one parameter.
  LearnedSums(const Program &program, LearnedRoute route, const Host &measurements, Formulas &host,
              Regions &workspace);
  LearnedSums(const Program &program, const Host &measurements, Formulas &host, Regions &workspace)
      : LearnedSums(program, LearnedRoute::general(program), measurements, host, workspace) {}

  /// Its `pairs` have no sums here.
  LearnedRoute route;

  /// Each of `magnitudes` bounds some of the parameter's terms, and together they cover all.
  void measure(KernelBuilder &b, Attribute parameter, const Expr &magnitudes) const;
  /// The largest magnitude among a warp's f32, or NaN.
  static Expr largestIn(KernelBuilder &b, const Expr &terms);
  /// How many units make 1.
  Expr unitsOf(KernelBuilder &b, Attribute parameter) const;
  /// `operands` are those of the fetch or the read, inlined.
  void add(KernelBuilder &b, Operation *read, ArrayRef<Expr> operands, const Expr &units) const;
  /// The same in two steps. An element outside the tensor has the address 0.
  Expr addressOf(KernelBuilder &b, Operation *read, ArrayRef<Expr> operands) const;
  static void addAt(KernelBuilder &b, const Expr &address, const Expr &units);

  // These append nothing where nothing is learned.
  void addClearingKernel(ModuleOp module, std::vector<Kernel> &kernels) const;
  void addSinkKernel(ModuleOp module, const Deltas &deltas, bool measures,
                     std::vector<Kernel> &kernels) const;
  void addStoringKernels(ModuleOp module, std::vector<Kernel> &kernels) const;

private:
  struct Sums {
    int64_t parameter;
    SmallVector<Host> sizes;
    /// The addresses of the largest magnitude's bits, and of the elements in C order.
    Host largest, address, elements = 1;
  };

  const Program &program;
  Formulas &host;
  Host headroom;
  Regions memory;
  llvm::MapVector<Attribute, Sums> all;

  const Sums &of(Attribute parameter) const { return all.find(parameter)->second; }
  /// For a sink that differs from query to query.
  void takeSinksOfRows(KernelBuilder &b, const Deltas &deltas, const Deltas::Queries &queries,
                       bool measures) const;
  Expr placeOf(KernelBuilder &b, Operation *read, ArrayRef<Expr> indices) const;
  Expr largestOf(KernelBuilder &b, const Sums &sums) const {
    return b.load(b.arg64(sums.largest), true, b.i32(0));
  }
};

} // namespace attnc

#endif
