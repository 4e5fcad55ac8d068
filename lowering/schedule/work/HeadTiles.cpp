#include "lowering/schedule/work/HeadTiles.h"

namespace attnc {

HeadTiles::Tile HeadTiles::locate(KernelBuilder &b, const Expr &number) const {
  Expr slots = b.arg32(tiling.slots(b.host)), count = b.arg32(heads(b.host)),
       column = number / slots;
  return {tiling.locate(b, column / count, number % slots), column % count};
}

Expr HeadTiles::firstOf(KernelBuilder &b, const Sequence &sequence, const Expr &head) const {
  Expr column = tiling.storage.packed ? head : sequence.index * b.arg32(heads(b.host)) + head;
  return column * b.arg32(tiling.slots(b.host)) + tiling.firstSlot(b, sequence);
}

} // namespace attnc
