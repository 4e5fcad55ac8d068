#include "runtime/Error.h"
#include "tools/attnc/Settings.h"

#include <CLI/CLI.hpp>

#include <csignal>
#include <iostream>

namespace attnc::driver {
namespace {

CLI::App &addCommand(CLI::App &app, const char *name, const char *summary, Settings &s) {
  CLI::App &command = *app.add_subcommand(name, summary);
  command.add_option("file", s.file, "The program: a .attn file or a bundle")->required();
  command.add_flag("--json", s.json, "Print the report as one JSON object");
  command.add_option("--arch", s.archs, "Default: the GPU's, else sm_90; compile takes several")
      ->delimiter(',')
      ->allow_extra_args(false);
  command.add_flag("--no-tuning", s.ignoresTuning, "Ignore the tiles that `attnc tune` stored");
  command.add_flag("--no-cache", s.ignoresCache, "Neither read nor write the kernel cache");
  command.add_flag("--decode", s.decode,
                   "Split the keys of up to 16 queries among multiprocessors");
  command.add_option("--dtype", s.dtype, "Default: bf16")
      ->check(CLI::IsMember({"bf16", "fp16", "fp32"}));
  command.add_option("--quantize", s.quantize, "Q and K in INT8; with fp8, also P and V in E4M3")
      ->check(CLI::IsMember({"int8", "fp8"}));
  CLI::IsMember ofInputs({"e4m3", "bf16", "fp16", "fp32"});
  command.add_option("--q-dtype", s.qDtype, "e4m3, if Q is given so")->check(ofInputs);
  command.add_option("--kv-dtype", s.kvDtype, "Likewise K and V")->check(ofInputs);
  constexpr std::array kTileHelp = {"Queries in a tile", "Keys in a tile",
                                    "Streamed tiles in flight", "Computing warps"};
  for (size_t i = 0; i < kTileFlags.size(); ++i)
    command.add_option(kTileFlags[i], s.tiles[i],
                       concat(kTileHelp[i % 4], i < 4 ? "" : ", backward"));
  command
      .add_option("--block-lists", s.listBlock, "Take block lists of this size: N, or QUERIES,KEYS")
      ->delimiter(',')
      ->expected(1, 2)
      ->allow_extra_args(false)
      ->check(CLI::Range(1, INT32_MAX));
  command.add_option("--bind", s.bindings, "NAME=VALUE, NAME=FILE.npy or NAME=random")
      ->allow_extra_args(false);
  return command;
}

void addGradientOptions(CLI::App &command, Settings &s) {
  command.add_flag("--backward", s.backward, "Also the gradients of Q, K and V");
  command.add_option("--grad", s.learned, "Also the gradient of this parameter")
      ->allow_extra_args(false);
  command.add_flag("--deterministic", s.deterministic, "Gradients repeat bit for bit");
}

void addTrainingOptions(CLI::App &command, Settings &s) {
  addGradientOptions(command, s);
  auto *dOut = command.add_option("--dout", s.dOut, "The output's gradient, as .npy")->needs("--q");
  command.add_option("--dlse", s.dLse, "LSE's gradient")->needs(dOut);
  command
      .add_option("--splits", s.splits,
                  "Blocks that share a tile's backward work, or a decoded sequence's keys")
      ->check(CLI::Range(1, INT32_MAX));
  command
      .add_option("--stored-tile-cap", s.storedTileCap,
                  "Bytes of P and dS in the workspace at wide heads; default: 1GiB")
      ->transform(CLI::AsSizeValue(false))
      ->check(CLI::Range(int64_t{1}, INT64_MAX, "POSITIVE"));
  auto *dropout =
      command.add_option("--dropout", s.dropout, "The probability of dropping a weight");
  command.add_option("--dropout-seed", s.dropoutSeed, "Default: 0")->needs(dropout);
  command.add_option("--dropout-offset", s.dropoutOffset, "Default: 0")->needs(dropout);
}

void addCallOptions(CLI::App &command, Settings &s, bool needsFiles) {
  auto *q = command.add_option("--q", s.q, "Queries, as .npy")->required(needsFiles);
  auto *k = command.add_option("--k", s.k, "Keys")->required(needsFiles);
  auto *v = command.add_option("--v", s.v, "Values")->required(needsFiles);
  q->needs(k, v);
  k->needs(q);
  v->needs(q);
  command.add_option("--layout", s.layout, "Default: bhsd")->check(CLI::IsMember({"bhsd", "bshd"}));
  command.add_option("--device", s.device, "Default: the GPU if there is one, else the simulator")
      ->check(CLI::IsMember({"auto", "cuda", "sim"}));
  command.add_option("--scale", s.scale, "Default: 1 / sqrt(head size)");
  for (size_t i = 0; i < kMatrixScaleFlags.size(); ++i)
    command.add_option(kMatrixScaleFlags[i], s.matrixScales[i],
                       "Of that matrix in e4m3: X or FILE.npy");
  command.add_option("--align", s.align, "With end, the queries are the sequence's last")
      ->check(CLI::IsMember({"start", "end"}));
  command.add_option("--q-offset", s.positions[0], "The first query's position: N or FILE.npy");
  command.add_option("--kv-offset", s.positions[1], "The first key's position");
  command.add_option("--q-whole-len", s.positions[2], "The q_len that functions see");
  command.add_option("--kv-whole-len", s.positions[3], "The kv_len that functions see");
  auto *qStarts = command.add_option("--cu-seqlens-q", s.qStarts, "For packed [total, heads, dim]");
  auto *kvStarts =
      command.add_option("--cu-seqlens-kv", s.kvStarts, "Likewise")->needs(qStarts->needs(q));
  auto *table = command.add_option("--page-table", s.pageTable, "[batch, any]: K and V are pages");
  table->needs(command.add_option("--kv-lens", s.kvLens, "Each sequence's keys")->needs(table), q)
      ->excludes(kvStarts);
  command.add_option("--page-layout", s.pageLayout, "Default: nhd, [pages, page size, heads, dim]")
      ->check(CLI::IsMember({"nhd", "hnd"}));
  command.add_option("--split-size", s.splitSize, "Keys in a split; implies --decode")
      ->check(CLI::Range(1, INT32_MAX));
  command.add_flag("--omit-sink", s.omitsSink, "For a result to be merged; implies --decode");
  command.add_option("--partial-counts", s.lists[0], "Block lists, [batch, heads, query blocks]");
  command.add_option("--partial-indices", s.lists[1], "[batch, heads, query blocks, any]");
  command.add_option("--full-counts", s.lists[2], "Likewise");
  command.add_option("--full-indices", s.lists[3], "Likewise");
  command.add_option("--seed", s.seed, "Of random inputs, and of the simulator's order");
  if (needsFiles)
    return;
  command.add_option("--shape", s.shape, "B,H,Q,KV,D of random inputs")
      ->delimiter(',')
      ->expected(5)
      ->allow_extra_args(false)
      ->excludes(q);
  command.add_option("--kv-heads", s.kvHeads, "Of random inputs; default: H")->excludes(q);
  command.add_option("--v-head-dim", s.vHeadDim, "Of random inputs; default: D")->excludes(q);
  command.add_option("--page-size", s.pageSize, "Puts random K and V in shuffled pages")
      ->check(CLI::Range(1, 1 << 29))
      ->excludes(q);
}

int run(int argc, char **argv) {
  Settings s;
  CLI::App app("attnc compiles mask and score functions into attention kernels.", "attnc");
  app.set_version_flag("--version", attnc_version());
  app.require_subcommand(1);

  CLI::App &compile =
      addCommand(app, "compile", "Make a bundle, or show a stage of compilation", s);
  compile.add_option("--head-dim", s.headDim, "Of queries and keys")->required();
  compile.add_option("--v-head-dim", s.vHeadDim, "Of values; default: the same");
  compile.add_flag("--packed", s.packed, "For batches packed with cu_seqlens");
  compile.add_flag("--paged", s.paged, "For keys and values in a paged cache");
  compile.add_flag("--dropout", s.hasDropout, "For calls with dropout");
  addGradientOptions(compile, s);
  compile.add_option("--emit", s.emit, "Default: bundle")
      ->check(CLI::IsMember({"attn", "tile", "llvm", "ptx", "bundle"}));
  compile.add_option("-o,--output", s.output, "Text goes to standard output without it");

  CLI::App &runOnce = addCommand(app, "run", "Compute attention on .npy files", s);
  addCallOptions(runOnce, s, true);
  runOnce.add_option("--out", s.output, "The output, as float32 .npy")->required();
  runOnce.add_option("--lse", s.lse, "The log-sum-exp of each row");
  addTrainingOptions(runOnce, s);
  auto *folder = runOnce
                     .add_option("--grads", s.gradientFolder,
                                 "The folder for dq.npy, dk.npy, dv.npy and each dNAME.npy")
                     ->needs("--dout");
  for (const char *flag : {"--dout", "--grad", "--backward"})
    runOnce.get_option(flag)->needs(folder);

  CLI::App &check = addCommand(app, "check", "Measure the error against fp64", s);
  addCallOptions(check, s, false);
  addTrainingOptions(check, s);
  check.add_option("--against", s.against, "Judge this output, as .npy, in place of attnc's")
      ->needs("--q")
      ->excludes("--backward", "--grad", "--dout");
  check
      .add_option("--rows", s.checkedRows,
                  "About how many to measure; the rest are searched for gross errors")
      ->check(CLI::Range(int64_t{1}, INT64_MAX, "POSITIVE"));
  CLI::App &bench = addCommand(app, "bench", "Measure the time on the GPU", s);
  addCallOptions(bench, s, false);
  addTrainingOptions(bench, s);
  CLI::App &tune =
      addCommand(app, "tune", "Find the fastest tiles on the GPU, and remember them", s);
  addCallOptions(tune, s, false);
  addTrainingOptions(tune, s);

  CLI::App &show = addCommand(app, "show", "Draw the mask with its tile classes", s);
  addCallOptions(show, s, false);
  show.add_option("-o,--output", s.output, "A PNG file, in place of the terminal");
  show.add_option("--sequence", s.sequence, "Which to draw; default: 0");
  show.add_option("--head", s.head, "Likewise");

  try {
    app.parse(argc, argv);
  } catch (const CLI::Success &done) {
    return app.exit(done);
  } catch (const CLI::ParseError &error) {
    throw UsageError(error.what());
  }
  if (!s.qStarts.empty() && s.kvStarts.empty() && s.pageTable.empty())
    throw UsageError("--cu-seqlens-q requires --cu-seqlens-kv or --page-table");
  if (!compile && s.archs.size() > 1)
    throw UsageError("only compile takes several architectures");
  return compile   ? compileCommand(s)
         : tune    ? tuneCommand(s)
         : runOnce ? runCommand(s)
         : check   ? checkCommand(s)
         : bench   ? benchCommand(s)
                   : showCommand(s);
}

} // namespace
} // namespace attnc::driver

int main(int argc, char **argv) {
  // A write past a limit on file size must fail like any other, so that its file is removed.
  std::signal(SIGXFSZ, SIG_IGN);
  try {
    return attnc::driver::run(argc, argv);
  } catch (const attnc::driver::UsageError &error) {
    std::cerr << "error: " << error.what() << "\nnote: --help lists the options\n";
    return 2;
  } catch (const attnc::Error &error) {
    std::cerr << (error.status == ATTNC_INVALID_PROGRAM ? "" : "error: ") << error.what() << '\n';
  } catch (const std::bad_alloc &) {
    std::cerr << "error: out of host memory\n";
  } catch (const std::exception &error) {
    std::cerr << "error: " << error.what() << '\n';
  }
  return 1;
}
