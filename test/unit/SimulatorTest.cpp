// Breaks the real forward kernel in one place at a time, and expects the simulator to say so.
#include "lowering/Compile.h"
#include "runtime/Error.h"
#include "simulator/SimulatedDevice.h"
#include "test/unit/Harness.h"

namespace attnc::test {
namespace {

using Sabotage = std::function<void(tile::KernelOp)>;

std::string titleOf(Value allocation) {
  return allocation.getDefiningOp<tile::AllocOp>().getTitle().str();
}

/// Removes the waits for, or the arrivals on, one set of barriers.
template <typename Op>
Sabotage without(const std::string &barriers) {
  return [barriers](tile::KernelOp kernel) {
    kernel.walk([&](Op op) {
      if (titleOf(op.getBarriers()) == barriers)
        op.erase();
    });
  };
}

void makeTrue(OpOperand &condition) {
  OpBuilder b(condition.getOwner());
  condition.set(arith::ConstantIntOp::create(b, b.getUnknownLoc(), 1, 1));
}

struct Outcome {
  attnc_status status;
  std::vector<uint16_t> output;
};

/// A causal call with a bias, on 200 tokens and so with a cut last tile. The backward pass runs
/// only if the kernel to be sabotaged is one of its own.
Outcome run(const Sabotage &sabotage, uint64_t seed, int32_t arch = 90, bool paged = false,
            StringRef kernel = "forward") {
  bool backward = kernel != "forward";
  attnc_compile_options options{.emit = ATTNC_EMIT_SIMULATOR_BUNDLE,
                                .arch = arch,
                                .head_dim = 64,
                                .block_m = 128,
                                .block_n = 32,
                                .stages = 2,
                                .paged = paged};
  options.backward = backward;
  options.bwd_block_n = 64;
  attnc_bundle bundle{
      std::make_shared<Bundle>(attnc::compile("t: f32[kv_len]\n"
                                              "def mask(b, h, q, kv): return kv <= q\n"
                                              "def score(s, b, h, q, kv): return s + t[kv]",
                                              options)
                                   .bundle)};
  auto rebuild = [&](MLIRContext &context, const Bundle &source, Variant &variant) {
    Scheduled scheduled = buildKernels(context, source, variant);
    if (auto victim = scheduled.kernels->lookupSymbol<tile::KernelOp>(kernel))
      sabotage(victim);
    variant = scheduled.variant;
    return std::move(scheduled.kernels);
  };
  attnc_device device{sim::openSimulator({.multiprocessors = 2, .seed = seed}, rebuild)};
  attnc_module *loaded = nullptr;
  EXPECT_THAT(attnc_module_load(&device, &bundle, &loaded), IsOk());
  Owned<attnc_module> module(loaded, attnc_module_free);

  constexpr int64_t kHeads = 3, kLength = 200, kElements = kHeads * kLength * 64;
  std::vector<uint16_t> input(kElements);
  for (size_t i = 0; i < input.size(); ++i)
    input[i] = toHalfBits(ATTNC_BF16, std::sin(i * i));
  std::vector<float> bias(kLength);
  std::vector<char> workspace(1 << 20);
  Outcome outcome{ATTNC_OK, std::vector<uint16_t>(kElements)};
  attnc_tensor x{
      sizeof x, input.data(), ATTNC_BF16, 4, {1, kHeads, kLength, 64}, {0, kLength * 64, 64, 1}};
  attnc_tensor out = x, t{sizeof t, bias.data(), ATTNC_F32, 1, {kLength}, {1}};
  out.data = outcome.output.data();
  attnc_value binding{sizeof binding, "t", 0, &t};
  attnc_call call{.struct_size = sizeof call,
                  .q = &x,
                  .k = &x,
                  .v = &x,
                  .out = &out,
                  .bindings = &binding,
                  .binding_count = 1,
                  .workspace = workspace.data(),
                  .workspace_bytes = workspace.size()};
  // Two pages hold the keys. Their size is no multiple of 8, so every tile is gathered.
  std::array<int32_t, 2> pages = {0, 1};
  int32_t length = kLength;
  attnc_tensor cache{sizeof cache,
                     x.data,
                     ATTNC_BF16,
                     4,
                     {2, kLength / 2, kHeads, 64},
                     {kLength * 32, 64, kLength * 64, 1}};
  attnc_tensor table{sizeof table, pages.data(), ATTNC_I32, 2, {1, 2}, {2, 1}},
      lengths{sizeof lengths, &length, ATTNC_I32, 1, {1}};
  if (paged) {
    call.k = call.v = &cache;
    call.page_table = &table;
    call.kv_lens = &lengths;
  }
  std::vector<float> sums(kHeads * kLength);
  attnc_tensor lse{sizeof lse, sums.data(), ATTNC_F32, 3, {1, kHeads, kLength}, {0, kLength, 1}};
  call.lse = backward ? &lse : nullptr;
  outcome.status = attnc_forward(module.get(), &call);
  if (!backward)
    return outcome;

  std::vector<uint16_t> results(3 * kElements);
  std::array gradients = {x, x, x};
  for (auto [index, gradient] : llvm::enumerate(gradients))
    gradient.data = &results[index * kElements];
  call.dout = &x;
  call.dq = gradients.data();
  call.dk = &gradients[1];
  call.dv = &gradients[2];
  outcome.status = attnc_backward(module.get(), &call);
  return outcome;
}

void expectCaught(const Sabotage &sabotage, const char *text) {
  for (uint64_t seed = 0; seed < 5; ++seed)
    EXPECT_THAT(run(sabotage, seed).status, FailsWith(ATTNC_DEVICE_ERROR, text)) << "seed " << seed;
}

TEST(Simulator, GivesTheSameResultInEveryOrder) {
  auto intact = [](tile::KernelOp) {};
  Outcome first = run(intact, 0);
  ASSERT_THAT(first.status, IsOk());
  for (uint64_t seed = 1; seed < 20; ++seed)
    EXPECT_EQ(run(intact, seed).output, first.output);
}

TEST(Simulator, CatchesAMissingWait) {
  expectCaught(without<tile::AwaitOp>("Q full"), "reads 'Q'");
  expectCaught(without<tile::AwaitOp>("V full"), "before the barrier that says it is filled");
}

TEST(Simulator, CatchesEachMissingWaitInTheLoopOnMmaSync) {
  for (bool removesSync : {true, false}) {
    for (int which : {0, 1}) {
      auto sabotage = [&](tile::KernelOp kernel) {
        SmallVector<tile::AwaitCopiesOp> waits;
        kernel.walk([&](tile::AwaitCopiesOp op) { waits.push_back(op); });
        Operation *victim = waits[which];
        while (removesSync && !isa<tile::SyncOp>(victim))
          victim = victim->getNextNode();
        victim->erase();
      };
      EXPECT_EQ(run(sabotage, 0, 80).status, ATTNC_DEVICE_ERROR) << removesSync << which;
    }
  }
  EXPECT_THAT(run([](tile::KernelOp) {}, 0, 80).status, IsOk());
}

TEST(Simulator, CatchesGatheredRowsReadWithoutTheirWaitOrFence) {
  auto intact = [](tile::KernelOp) {};
  EXPECT_EQ(run(intact, 0, 90, true).output, run(intact, 0).output);
  EXPECT_THAT(run(without<tile::AwaitOp>("V full"), 0, 90, true).status,
              FailsWith(ATTNC_DEVICE_ERROR, "reads 'V'[0] before the barrier"));
  for (int which = 0; which < 4; ++which) {
    auto withoutFence = [&](tile::KernelOp kernel) {
      SmallVector<tile::FenceProxyOp> fences;
      kernel.walk([&](tile::FenceProxyOp op) { fences.push_back(op); });
      fences[which].erase();
    };
    EXPECT_THAT(run(withoutFence, 0, 90, true).status,
                FailsWith(ATTNC_DEVICE_ERROR, "without a fence"))
        << which;
  }
}

TEST(Simulator, CatchesAGroupsOwnWritesUsedWithoutItsFence) {
  EXPECT_THAT(run([](tile::KernelOp) {}, 0, 90, false, "backward").status, IsOk());
  for (auto [which, text] : {std::pair(0, "multiplies 'dS'"), {1, "sends 'dQ'"}}) {
    auto withoutFence = [&](tile::KernelOp kernel) {
      SmallVector<tile::FenceProxyOp> fences;
      kernel.walk([&](tile::FenceProxyOp op) { fences.push_back(op); });
      fences[which].erase();
    };
    EXPECT_THAT(run(withoutFence, 0, 90, false, "backward").status,
                FailsWith(ATTNC_DEVICE_ERROR, text));
  }
}

TEST(Simulator, CatchesABufferOverwrittenInUse) {
  expectCaught(without<tile::AwaitOp>("V free"), "overwrites 'V'[0] while it is in use");
}

TEST(Simulator, CatchesAReleaseBeforeTheMmaHasRead) {
  auto releaseEarly = [](tile::KernelOp kernel) {
    SmallVector<tile::ArriveOp> releases;
    kernel.walk([&](tile::ArriveOp op) {
      if (titleOf(op.getBarriers()) == "V free")
        releases.push_back(op);
    });
    // Each release directly follows the wait for its MMA, but for the arithmetic of its slot.
    for (tile::ArriveOp release : releases) {
      Operation *wait = release;
      while (!isa<tile::WaitOp>(wait))
        wait = wait->getPrevNode();
      wait->moveAfter(release);
    }
  };
  expectCaught(releaseEarly, "overwrites 'V'");
}

TEST(Simulator, CatchesAnAccumulatorReadInFlight) {
  auto waitLess = [](tile::KernelOp kernel) {
    kernel.walk([](tile::WaitOp wait) { wait.setLater(wait.getLater() + 1); });
  };
  expectCaught(waitLess, "MMA is still in flight");
}

TEST(Simulator, CatchesADeadlock) {
  expectCaught(without<tile::ArriveOp>("K free"), "deadlock");
  expectCaught(without<tile::ArriveOp>("K free"), "'load K' waits for 'K free'[0]");
}

TEST(Simulator, CatchesAReadOutsideATensor) {
  auto unchecked = [](tile::KernelOp kernel) {
    kernel.walk([](tile::LoadOp load) {
      if (load.getType().isF32() && load->getParentOfType<tile::MapOp>())
        makeTrue(load.getConditionMutable());
    });
  };
  expectCaught(unchecked, "reads 4 bytes outside every tensor, at byte 800 of t, which spans 800");
}

TEST(Simulator, CatchesAWriteOutsideATensor) {
  auto unchecked = [](tile::KernelOp kernel) {
    kernel.walk([](tile::StoreOp store) { makeTrue(store.getConditionMutable()); });
  };
  expectCaught(unchecked, "writes 4 bytes outside every tensor");
}

TEST(Simulator, CatchesAPlanReadBeforeItIsWritten) {
  auto hasty = [](tile::KernelOp kernel) {
    kernel.walk([](tile::AwaitPreviousKernelOp wait) { wait.erase(); });
  };
  expectCaught(hasty, "the plan before waiting for the previous kernel");
  EXPECT_THAT(run(hasty, 0, 90, false, "backward_deltas").status,
              FailsWith(ATTNC_DEVICE_ERROR, "writes the plan before waiting"));
  EXPECT_THAT(run(hasty, 0, 90, false, "round_dk_dv_dq").status,
              FailsWith(ATTNC_DEVICE_ERROR, "uses global memory before waiting"));
}

TEST(Simulator, CatchesAKernelThatCanEndBeforeThePreviousOne) {
  auto detached = [](tile::KernelOp kernel) {
    kernel.walk([](tile::AwaitPreviousKernelOp wait) {
      for (auto store : llvm::make_early_inc_range(wait->getBlock()->getOps<tile::StoreOp>()))
        store.erase();
      wait.erase();
    });
  };
  EXPECT_THAT(run(detached, 0, 90, false, "backward_deltas").status,
              FailsWith(ATTNC_DEVICE_ERROR, "ends without waiting for the previous kernel"));
}

} // namespace
} // namespace attnc::test
