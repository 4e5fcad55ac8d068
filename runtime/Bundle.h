// What a bundle holds. docs/c-api.md describes the file.
#ifndef ATTNC_RUNTIME_BUNDLE_H
#define ATTNC_RUNTIME_BUNDLE_H

#include "attnc/runtime.h"
#include "runtime/Formula.h"
#include "runtime/Term.h"
#include "runtime/TokenOrder.h"

#include <algorithm>
#include <array>
#include <memory>
#include <string>
#include <vector>

namespace attnc {

constexpr int32_t kBundleVersion = 2;

/// A decode bundle has a kernel for calls whose sequences have at most this many queries.
constexpr int64_t kMostDecodeQueries = 16;

/// Whose tensor cores take E4M3.
constexpr int32_t kFirstE4m3Arch = 89;

/// What is fixed when a program is compiled, besides the architecture and the tiles.
struct Problem {
  int32_t dtype = ATTNC_BF16;
  int32_t headDim = 0, vHeadDim = 0;
  bool packed = false;
  /// The block size of the caller's block lists; 0 without them.
  int32_t listBlockQ = 0, listBlockKv = 0;
  bool dropout = false, backward = false, deterministic = false;
  bool paged = false, decode = false;
  int32_t quantize = ATTNC_QUANTIZE_NONE;
  /// `dtype`, or an 8-bit float.
  int32_t qDtype = ATTNC_BF16, kvDtype = ATTNC_BF16;
  bool tokenScales = false, writer = false, scaledRows = false;
  bool maxScores = false, statistics = false, tangents = false;
  /// Whether the program gives weights that are not divided by their sum.
  bool unnormalized = false;

  int32_t firstArch() const { return quantize == ATTNC_QUANTIZE_FP8 ? kFirstE4m3Arch : 80; }
};

struct Tiles {
  int32_t blockM = 0, blockN = 0, stages = 0, warps = 0;

  bool operator==(const Tiles &) const = default;
};

struct Parameter {
  struct Size {
    /// Empty for a constant.
    std::string name;
    int64_t constant = 0;
  };
  std::string name;
  int32_t dtype = 0;
  /// Empty for a scalar.
  std::vector<Size> sizes;
  bool inMask = false, hasDefault = false;
  double fallback = 0;
  bool learned = false;
};

/// The message for a name that is none of these.
inline std::string noSuchParameter(const std::vector<Parameter> &parameters,
                                   std::string_view name) {
  std::string message = "the program has no parameter '" + std::string(name) + "'";
  for (const Parameter &parameter : parameters)
    message += (&parameter == parameters.data() ? "; it has " : ", ") + parameter.name;
  return message;
}

/// A TMA descriptor's contents, innermost dimension first. A map of four dimensions has a fifth
/// size of 0.
template <typename Number>
struct TensorMapOf {
  Number address{};
  std::array<Number, 5> sizes{}, box{};
  /// In bytes, from the second dimension on. Addresses wrap around at 2^64.
  std::array<Number, 4> strides{};
  /// 1, 2 or 4.
  int32_t elementBytes = 2;

  bool operator==(const TensorMapOf &) const = default;
};

struct Argument {
  enum class Kind : uint8_t { I32, I64, TensorMap, Count };
  Kind kind = Kind::I32;
  /// A formula, or an index into the kernel's tensor maps.
  int32_t source = 0;
};

/// The i64 in a variant's code where its kernels record a fault: the number of its cause, counted
/// from 1, above the 32 bits of its sequence.
constexpr const char *kFaultWord = "attnc_fault";

struct Kernel {
  /// Consecutive kernels of a `Round` run together, once for each of the variant's rounds.
  enum class Stage : uint8_t { Plan, Attention, Round, List, Count };
  std::string name;
  Stage stage = Stage::Attention;
  /// A kernel with no blocks is skipped.
  FormulaId blocks = 0;
  int32_t threads = 0, sharedBytes = 0;
  /// It may start while the call's previous kernel still runs, and waits for that one itself.
  bool overlapsPrevious = false;
  std::vector<Argument> arguments;
  std::vector<TensorMapOf<FormulaId>> tensorMaps;
  /// It divides `blocks`.
  int32_t clusterSize = 1;
  /// Whether its tiles are the variant's `decodeTiles`.
  bool hasDecodeTiles = false;
  /// As `overlapsPrevious`, also where it is the call's first kernel.
  bool overlapsCaller = false;

  bool plans() const { return stage == Stage::Plan || stage == Stage::List; }
};

/// A variant serves a call only if `value` is at most `limit`.
struct Requirement {
  FormulaId value = 0;
  int64_t limit = 0;
  /// Completes "the call needs 123 ...".
  std::string what;
};

/// A plan starts with the classes of its tiles, two bits each: [head tables][batch tables][rows].
/// In a packed batch, sequence b's rows start at its first query / BLOCK_M + b. In a caller's plan,
/// the backward variant's bytes follow the forward one's.
struct PlanShape {
  FormulaId bytes = 0, headTables = 0, batchTables = 0, rows = 0, rowBytes = 0;
  /// Equal for variants whose plans can be exchanged.
  uint64_t fingerprint = 0;
  /// What the host can see of the shapes and of the values that a plan was filled for.
  std::vector<FormulaId> shapeKeys, valueKeys;
  /// A decode variant's list of work comes last in a caller's plan. It depends on these keys too,
  /// and a call that differs in them makes its own. Without keys, there is no list.
  std::vector<FormulaId> listKeys;
  FormulaId listBytes = 0;
};

enum class Direction : uint8_t { Forward, Backward, Merge, Write, Statistics, Tangents, Count };

struct Variant {
  int32_t arch = 0;
  Direction direction = Direction::Forward;
  Tiles tiles;
  /// Its PTX runs on every architecture from the problem's first on that has the shared memory.
  bool isPortable = false;
  FormulaId rounds = 0;
  std::vector<Formula> formulas;
  std::vector<Requirement> requirements;
  /// Without the plan, which follows it when the call makes its own.
  FormulaId workspaceBytes = 0;
  PlanShape plan;
  std::vector<Kernel> kernels;
  /// Both are empty in a bundle for the simulator alone. The driver assembles the PTX if there is
  /// no cubin, or if it is too old for this one.
  std::string ptx, cubin;
  /// Of a decode bundle's kernel for short queries.
  Tiles decodeTiles;
  /// The messages of the faults that its kernels can record.
  std::vector<std::string> causes;
  ProgramTerms program;
  /// A variant with an order precedes one without, which serves the calls that it cannot.
  TokenOrder order;
  /// If not 0, its blocks take whole sequences of at most this many tokens, and need no plan. It
  /// precedes the variants that serve longer calls, and that make and read plans.
  int32_t tinyLen = 0;

  bool attends() const { return direction <= Direction::Backward; }
  /// Whether it must check the program's indices. The backward pass learns of a fault from LSE.
  bool checksIndices() const {
    return direction == Direction::Forward || direction >= Direction::Statistics;
  }
  int32_t sharedBytes() const {
    return std::ranges::max(kernels, {}, &Kernel::sharedBytes).sharedBytes;
  }
};

struct Bundle {
  int32_t version = kBundleVersion;
  std::string source, fileName;
  Problem problem;
  std::vector<Parameter> parameters;
  std::vector<Variant> variants;

  /// In order, each once.
  std::vector<int32_t> archs() const;
  attnc_bundle_info describe(int32_t arch) const;

  std::string serialize() const;
  /// Checks every index, so that what it returns is safe to use. Throws an Error.
  static Bundle deserialize(std::string_view bytes);
};

/// 64-bit FNV-1a.
uint64_t hashBytes(std::string_view bytes, uint64_t seed = 0xCBF29CE484222325);

} // namespace attnc

// NOLINTNEXTLINE(readability-identifier-naming): the C interface names it.
struct attnc_bundle {
  std::shared_ptr<const attnc::Bundle> contents;
};

#endif
