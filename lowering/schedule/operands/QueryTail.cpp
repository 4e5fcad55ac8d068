#include "lowering/schedule/operands/QueryTail.h"

namespace attnc {

Kernel buildQueryJoin(ModuleOp module, const Program &program, Formulas &host, Regions &workspace) {
  KernelBuilder b(module, "join_queries", host);
  HostOperand q = host[Role::Q];
  int64_t rowBytes = program.headDim() * program.elementBytes(),
          ownBytes = program.vHeadDim() * program.elementBytes();
  Host isSplit = host[Role::QTail].given(), rows = isSplit * q.size(0) * q.size(1) * q.size(2);
  Host address = workspace.reserve(rows * rowBytes);
  addWarpRole(b, "row", rows, [&](const Expr &unit, const Expr &) {
    Expr length = b.arg32(q.size(2)), heads = b.arg32(q.size(1));
    // The copy keeps the caller's order.
    Sequence whole{unit / length / heads, {b.i32(0)}};
    auto rowIn = [&](Role part) {
      return rowAddress(b, part, whole, unit / length % heads, unit % length);
    };
    Expr byte = b.lanesFor(rowBytes / 8) * 8;
    Expr source = select(byte < ownBytes, rowIn(Role::Q), rowIn(Role::QTail) - ownBytes);
    b.store(b.load(source + byte.i64(), byte < rowBytes, b.i64(0)),
            b.arg64(address) + unit.i64() * rowBytes + byte.i64(), byte < rowBytes);
  });
  Kernel kernel = b.finish(Kernel::Stage::Attention, ceilDiv(rows, kWarpsPerBlock), true);

  std::array<Host, 3> strides = {q.size(1) * q.size(2) * rowBytes, q.size(2) * rowBytes, rowBytes};
  host.replace(Role::Q, Field::Address, 0, select(isSplit, address, q.address()));
  host.replace(Role::Q, Field::Size, 3, program.headDim());
  for (auto [dimension, stride] : llvm::enumerate(strides)) {
    auto which = static_cast<int64_t>(dimension);
    host.replace(Role::Q, Field::Stride, which,
                 select(isSplit, (1 < q.size(which)) * stride, q.stride(which)));
  }
  return kernel;
}

} // namespace attnc
