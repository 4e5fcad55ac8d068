#include "lowering/schedule/backward/FoldedValues.h"

#include "lowering/schedule/guards/RowWalk.h"

namespace attnc {

constexpr int64_t kWidestOrdinaryHead = 256;

FoldedValues::FoldedValues(const Program &program, Formulas &host, Regions &workspace)
    : isPossible(program.headDim() > kWidestOrdinaryHead &&
                 program.vHeadDim() <= program.headDim()),
      program(program) {
  if (!isPossible)
    return;
  HostOperand k = host[Role::K], dv = host[Role::DV];
  Host ofDk = host[Role::DK].address();
  isFolded = 1 - (ofDk < dv.address()) - (dv.address() < ofDk);
  Host bytes = program.vHeadDim() * program.elementBytes();
  for (int64_t dimension : {2, 1, 0}) {
    host.replace(Role::DV, Field::Stride, dimension,
                 select(isFolded, (1 < k.size(dimension)) * bytes, dv.stride(dimension)));
    bytes = bytes * k.size(dimension);
  }
  host.replace(Role::DV, Field::Address, 0,
               select(isFolded, workspace.reserve(bytes, 128), dv.address()));
}

void FoldedValues::addKernel(ModuleOp module, Formulas &host, std::vector<Kernel> &kernels) const {
  if (!isPossible)
    return;
  KernelBuilder b(module, "fold_dv", host);
  HostOperand k = host[Role::K];
  Host rows = k.size(0) * k.size(1) * k.size(2);
  addWarpRole(b, "row", rows, [&](const Expr &unit, const Expr &) {
    Expr length = b.arg32(k.size(2)), heads = b.arg32(k.size(1)), column = unit / length;
    Sequence whole{column / heads, {b.i32(0)}, {b.i32(0)}};
    auto addressIn = [&](Role of) {
      return rowAddress(b, of, whole, column % heads, unit % length);
    };
    RowVector sum = RowVector::load(b, program, Role::DV, addressIn(Role::DK));
    sum.addScaled(RowVector::load(b, program, Role::DV, addressIn(Role::DV)), b.f32(1));
    sum.store(addressIn(Role::DK));
  });
  kernels.push_back(
      b.finish(Kernel::Stage::Attention, isFolded * ceilDiv(rows, kWarpsPerBlock), true));
}

} // namespace attnc
