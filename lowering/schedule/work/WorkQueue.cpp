#include "lowering/schedule/work/WorkQueue.h"

namespace attnc {

WorkQueue::WorkQueue(KernelBuilder &b, const Options &options)
    : slots(options.slots), b(b), isListed(options.isListed),
      ring(b, "work", slots, options.consumerWarps),
      words(b.words("work items", slots * WorkItem::wordsOf(isListed))) {
  if (options.isPaced)
    requests = b.allocate("work wanted", b.getType<tile::BarriersType>(1, 1));
}

void WorkQueue::schedule(const Tickets &tickets, const Expr &count, Expr &number,
                         KernelBuilder::Carried carried,
                         function_ref<void(const Expr &)> take) const {
  Expr ticket = tickets.first(b);
  number = b.i32(0);
  SmallVector<Expr *> state = {&ticket, &number};
  llvm::append_range(state, carried);
  b.whileLoop(
      state, [&] { return ticket < count; },
      [&] {
        take(ticket);
        ticket = tickets.next(b, ticket, count);
      });
  WorkItem end;
  end.tiles = b.i32(-1);
  push(number, end, [] {});
}

void WorkQueue::push(const Expr &number, const WorkItem &item,
                     function_ref<void()> complete) const {
  ring.awaitFree(number);
  amend(number, item);
  complete();
  ring.publish(number);
}

void WorkQueue::awaitRequest(const Expr &earlier) const {
  tile::AwaitOp::create(b, requests, b.i32(0), earlier & 1);
}

Expr WorkQueue::awaitItem(const Expr &number) const {
  await(number);
  // An item's first word counts its tiles. The last item has no other.
  return b.read(words, slot(number) * WorkItem::wordsOf(isListed)) >= 0;
}

void WorkQueue::requestNext(const Expr &condition) const {
  tile::ArriveOp::create(b, requests, b.i32(0), condition);
}

void WorkQueue::forEachItem(
    function_ref<void(const Expr &, const WorkItem &, const Expr &)> load) const {
  Expr number = b.i32(0), earlier = b.i32(0);
  b.whileLoop(
      {&number, &earlier}, [&] { return awaitItem(number); },
      [&] {
        WorkItem item = (*this)[number];
        load(number, item, earlier);
        release(number);
        earlier = earlier + item.tiles;
        number = number + 1;
      });
}

} // namespace attnc
