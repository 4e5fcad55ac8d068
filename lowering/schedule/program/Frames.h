// The sizes of an order's grid, as the host knows them.
#ifndef ATTNC_LOWERING_SCHEDULE_PROGRAM_FRAMES_H
#define ATTNC_LOWERING_SCHEDULE_PROGRAM_FRAMES_H

#include "lowering/schedule/program/Sequence.h"

namespace attnc {

inline Host valueOf(Formulas &host, const TokenOrder::Count &count) {
  Host value = count.factor;
  for (int32_t scalar : count.scalars)
    value = value * host.parameter(scalar).number();
  return value;
}

/// For a variant with an order. From the host it takes neither a division nor a register.
inline Host framesAlong(Formulas &host, attn::Axis axis) {
  const TokenOrder &order = *host.order;
  Host frames = host[AxisRoles::of(axis).matrix].size(2) - valueOf(host, order.start);
  for (const TokenOrder::Axis &inner : llvm::drop_begin(order.axes))
    frames = frames / valueOf(host, inner.size);
  return min(frames, order.axes[0].size.factor);
}

} // namespace attnc

#endif
