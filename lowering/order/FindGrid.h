// The grid that a mask's arithmetic implies.
#ifndef ATTNC_LOWERING_ORDER_FINDGRID_H
#define ATTNC_LOWERING_ORDER_FINDGRID_H

#include "lowering/order/Digits.h"

namespace attnc {

/// An order with one axis, whose start is what the mask takes off a position before it divides
/// that.
TokenOrder findStart(Block &mask);

/// Splits the grid's axes wherever the mask divides a coordinate, or takes its remainder.
void splitAxes(Block &mask, TokenOrder &grid);

/// Lets tokens follow the grid if the mask tests a position by itself, as it does to tell text from
/// video. If the test is for the end of a frame, the grid ends there.
void findRest(Block &mask, TokenOrder &grid);

} // namespace attnc

#endif
