#include "lowering/schedule/program/Frames.h"

namespace attnc {
namespace {

constexpr int64_t kBrickRows = TokenOrder::kBrickRows;

/// A frame's tokens, or with its padding its rows.
Expr frameOf(KernelBuilder &b, bool isPadded) {
  int64_t constant = 1;
  Host all = 1;
  for (const auto &[size, brick] : llvm::drop_begin(b.host.order->axes)) {
    int64_t unit = isPadded ? brick : 1;
    constant *= size.scalars.empty() ? llvm::divideCeilSigned(size.factor, unit) * unit : 0;
    all = all * roundUp(valueOf(b.host, size), unit);
  }
  return constant > 0 ? b.i32(constant) : b.arg32(all);
}

Expr firstFrameOf(KernelBuilder &b, const Expr &firstToken) {
  Expr frame = frameOf(b, false);
  return (max(firstToken - valueOf(b, b.host.order->start), 0) + frame - 1) / frame;
}

Expr paddingOf(KernelBuilder &b, const Extent &extent) {
  int64_t thickness = b.host.order->axes[0].brick;
  return (-extent.before & (kBrickRows - 1)) +
         ((extent.frames + (thickness - 1)) & -thickness) * frameOf(b, true) -
         extent.frames * frameOf(b, false);
}

} // namespace

Host valueOf(Formulas &host, const TokenOrder::Count &count) {
  Host value = count.factor;
  for (int32_t scalar : count.scalars)
    value = value * host.parameter(scalar).number();
  return value;
}

Expr valueOf(KernelBuilder &b, const TokenOrder::Count &count) {
  return count.scalars.empty() ? b.i32(count.factor) : b.arg32(valueOf(b.host, count));
}

Expr stretched(const Expr &tokens, const Expr &stretch) {
  return tokens / kBrickRows * stretch + tokens % kBrickRows * stretch / kBrickRows;
}

Extent evenExtent(KernelBuilder &b, attn::Axis axis) {
  Formulas &host = b.host;
  auto own = [&](Placement which) { return placementAlong(host, axis, which); };
  auto wholeOf = [&](attn::Axis of) {
    HostOperand given = host[AxisRoles::of(of).whole];
    return select(given.given(), given.number(),
                  placementAlong(host, of, Placement::FirstToken) + tokensAlong(host, of));
  };
  Host whole = wholeOf(axis);
  if (axis == attn::Axis::Q)
    whole = select(host[Quantity::AlignEnd], wholeOf(attn::Axis::Kv), whole);
  return {.start = b.i32(0),
          .length = b.arg32(host[lengthAlong(axis)]),
          .offset = b.i32(0),
          .whole = b.arg32(whole),
          .firstToken = b.arg32(own(Placement::FirstToken)),
          .before = host.order->start.factor == 0 ? b.i32(0) : b.arg32(own(Placement::Before)),
          .frames = b.arg32(own(Placement::Frames)),
          .firstFrame = b.arg32(own(Placement::FirstFrame)),
          .unpadded = b.arg32(own(Placement::Tokens))};
}

void putInOrder(KernelBuilder &b, Sequence &sequence, bool isPaged, const Expr &isCut) {
  const TokenOrder &order = *b.host.order;
  Expr frame = frameOf(b, false), hasGrids = ~isCut;
  for (Extent *extent : {&sequence.q, &sequence.kv}) {
    Expr tokens = extent->unpadded = extent->length;
    extent->firstToken = std::exchange(extent->offset, b.i32(0));
    extent->firstFrame = firstFrameOf(b, extent->firstToken);
    extent->before = valueOf(b, order.start) + extent->firstFrame * frame - extent->firstToken;
    extent->frames = min(max(tokens - extent->before, 0) / frame,
                         order.axes[0].size.factor - extent->firstFrame);
    extent->length = tokens + paddingOf(b, *extent);
    hasGrids = hasGrids & (tokens >= order.fewestTokens) &
               (extent->frames >= order.fewestFrames(isPaged)) &
               (extent->length <= stretched(tokens, b.i32(order.mostStretch())));
  }
  // Bricks on one side alone would be worse than on neither.
  for (Extent *extent : {&sequence.q, &sequence.kv}) {
    extent->length = select(hasGrids, extent->length, extent->unpadded);
    extent->before = select(hasGrids, extent->before, 0);
    extent->frames = select(hasGrids, extent->frames, 0);
  }
}

void completeOrder(KernelBuilder &b, Extent &extent) {
  extent.offset = b.i32(0);
  extent.firstFrame = firstFrameOf(b, extent.firstToken);
  extent.unpadded = extent.length - paddingOf(b, extent);
}

} // namespace attnc
