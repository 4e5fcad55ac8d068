#include "runtime/Bundle.h"
#include "runtime/Dtype.h"
#include "runtime/Error.h"

#include <utility>

namespace attnc {
namespace {

constexpr std::string_view kMagic = "\x89"
                                    "attnc\r\n";

struct Header {
  std::array<char, kMagic.size()> magic;
  uint64_t version, payloadBytes, checksum;
};
static_assert(std::endian::native == std::endian::little && sizeof(Header) == 32);

void check(bool holds, const char *what) {
  if (!holds)
    fail(ATTNC_INVALID_BUNDLE, "the bundle is damaged: ", what);
}

// The order of the fields, for both directions. A later version appends, and tests the version.
// clang-format off
void fields(auto &io, Problem &x) {
  io(x.dtype, x.headDim, x.vHeadDim, x.packed, x.listBlockQ, x.listBlockKv, x.dropout, x.backward,
     x.deterministic, x.paged, x.decode, x.quantize, x.qDtype, x.kvDtype);
  if (io.version >= 2)
    io(x.tokenScales, x.writer, x.scaledRows, x.maxScores, x.statistics, x.tangents, x.unnormalized);
}
void fields(auto &io, Tiles &x) { io(x.blockM, x.blockN, x.stages, x.warps); }
void fields(auto &io, Parameter::Size &x) { io(x.name, x.constant); }
void fields(auto &io, Parameter &x) {
  io(x.name, x.dtype, x.sizes, x.inMask, x.hasDefault, x.fallback, x.learned);
}
void fields(auto &io, Formula &x) { io(x.kind, x.a, x.b); }
void fields(auto &io, TensorMapOf<FormulaId> &x) {
  io(x.address, x.sizes, x.box, x.strides);
  if (io.version >= 2)
    io(x.elementBytes);
}
void fields(auto &io, Argument &x) { io(x.kind, x.source); }
void fields(auto &io, Kernel &x) {
  io(x.name, x.stage, x.blocks, x.threads, x.sharedBytes, x.overlapsPrevious, x.arguments, x.tensorMaps);
  if (io.version >= 2)
    io(x.clusterSize, x.hasDecodeTiles, x.overlapsCaller);
  else
    x.hasDecodeTiles = x.name == "decode";
}
void fields(auto &io, Requirement &x) { io(x.value, x.limit, x.what); }
void fields(auto &io, PlanShape &x) {
  io(x.bytes, x.headTables, x.batchTables, x.rows, x.rowBytes, x.fingerprint, x.shapeKeys, x.valueKeys);
  if (io.version >= 2)
    io(x.listKeys, x.listBytes);
}
void fields(auto &io, Term &x) { io(x.kind, x.a, x.b, x.c); }
void fields(auto &io, IndexCheck &x) { io(x.index, x.size, x.isOutside, x.cause); }
void fields(auto &io, ProgramTerms &x) { io(x.terms, x.checks, x.isVisible, x.isDiagonalVisible, x.cause); }
void fields(auto &io, TokenOrder::Count &x) { io(x.factor, x.scalars); }
void fields(auto &io, TokenOrder::Axis &x) { io(x.size, x.brick); }
void fields(auto &io, TokenOrder &x) { io(x.axes, x.start, x.hasRest, x.fewestTokens, x.mostRowsPercent); }
void fields(auto &io, Variant &x) {
  io(x.arch, x.direction, x.tiles, x.isPortable, x.rounds, x.formulas, x.requirements,
     x.workspaceBytes, x.plan, x.kernels, x.ptx, x.cubin, x.decodeTiles);
  if (io.version >= 2)
    io(x.causes, x.program, x.order, x.tinyLen);
}
void fields(auto &io, Bundle &x) { io(x.source, x.fileName, x.problem, x.parameters, x.variants); }
// clang-format on

template <typename T>
concept Number = std::is_arithmetic_v<T> || std::is_enum_v<T>;

/// Every number takes 8 bytes. Strings and lists are preceded by their length.
struct Writer {
  std::string bytes;
  uint64_t version = kBundleVersion;

  void operator()(auto &...values) { (write(values), ...); }

  template <typename T>
  void write(T &value) {
    if constexpr (std::is_same_v<T, double>) {
      word(std::bit_cast<int64_t>(value));
    } else if constexpr (Number<T>) {
      word(static_cast<int64_t>(value));
    } else if constexpr (std::is_same_v<T, std::string>) {
      word(std::ssize(value));
      bytes += value;
    } else if constexpr (std::ranges::range<T>) {
      word(std::ssize(value));
      for (auto &item : value)
        write(item);
    } else {
      fields(*this, value);
    }
  }

  void word(int64_t value) { bytes.append(reinterpret_cast<const char *>(&value), sizeof value); }
};

struct Reader {
  std::string_view rest;
  uint64_t version;

  void operator()(auto &...values) { (read(values), ...); }

  template <typename T>
  void read(T &value) {
    if constexpr (Number<T> && sizeof(T) == sizeof(int64_t)) {
      value = std::bit_cast<T>(word());
    } else if constexpr (Number<T>) {
      int64_t number = word(), end = std::is_same_v<T, bool> ? 2 : int64_t{INT32_MAX} + 1;
      if constexpr (std::is_enum_v<T>)
        end = static_cast<int64_t>(T::Count);
      check(number >= 0 && number < end, "a number is out of range");
      value = static_cast<T>(number);
    } else if constexpr (std::is_same_v<T, std::string>) {
      value = take(word());
    } else if constexpr (requires { value.emplace_back(); }) {
      // Growing item by item keeps a false length from allocating anything.
      for (auto count = static_cast<uint64_t>(word()); count > 0; --count)
        read(value.emplace_back());
    } else if constexpr (std::ranges::range<T>) {
      check(word() == std::ssize(value), "a list has the wrong length");
      for (auto &item : value)
        read(item);
    } else {
      fields(*this, value);
    }
  }

  std::string_view take(uint64_t count) {
    check(count <= rest.size(), "a length runs past its end");
    return std::exchange(rest, rest.substr(count)).substr(0, count);
  }
  int64_t word() { return loadAs<int64_t>(take(sizeof(int64_t)).data()); }
};

template <typename End>
void checkIndex(int64_t index, End end) {
  check(index >= 0 && index < static_cast<int64_t>(end), "an index is out of range");
}

void validateFormulas(const std::vector<Formula> &formulas, size_t parameters) {
  for (size_t index = 0; index < formulas.size(); ++index) {
    auto [kind, a, b] = formulas[index];
    if (kind == Formula::Kind::Quantity) {
      checkIndex(a, Quantity::Count);
    } else if (kind >= Formula::Kind::Role && kind <= Formula::Kind::Gradient) {
      checkIndex(a, kind == Formula::Kind::Role ? static_cast<size_t>(Role::Count) : parameters);
      checkIndex(b, Field::Count);
    } else if (kind != Formula::Kind::Constant) {
      checkIndex(a, index);
      checkIndex(b, index);
    }
  }
}

void validateTerms(const Variant &variant, size_t parameters) {
  const ProgramTerms &program = variant.program;
  constexpr int kMostDimensions = 4;
  for (size_t index = 0; index < program.terms.size(); ++index) {
    auto [kind, a, b, c] = program.terms[index];
    if (kind == Term::Kind::Range) {
      check(a <= b, "a range is empty");
    } else if (kind == Term::Kind::Variable) {
      checkIndex(a, Variable::Count);
    } else if (kind <= Term::Kind::Size) {
      checkIndex(a, parameters);
      checkIndex(b, kMostDimensions);
    } else {
      for (int64_t operand : {a, b, c})
        checkIndex(operand, index);
    }
  }
  for (TermId id : {program.isVisible, program.isDiagonalVisible, program.cause})
    checkIndex(id, std::max<size_t>(program.terms.size(), 1));
  for (const IndexCheck &each : program.checks) {
    for (TermId id : {each.index, each.size, each.isOutside})
      checkIndex(id, program.terms.size());
    checkIndex(each.cause - 1, variant.causes.size());
  }
}

void validateOrder(const TokenOrder &order, size_t parameters) {
  auto bounded = [&](const TokenOrder::Count &count, int64_t least) {
    for (int32_t scalar : count.scalars)
      checkIndex(scalar, parameters);
    checkIndex(count.factor, TokenOrder::kMostRows + 1);
    checkIndex(count.factor - least, TokenOrder::kMostRows + 1);
    return count.factor;
  };
  bounded(order.start, 0);
  int64_t frame = 1, rows = 1;
  for (const TokenOrder::Axis &axis : order.axes) {
    int64_t size = bounded(axis.size, 1);
    frame *= &axis == order.axes.data() ? 1 : size;
    rows *= axis.brick;
    checkIndex(frame - 1, TokenOrder::kMostFrameTokens);
    checkIndex(rows - 1, TokenOrder::kBrickRows);
  }
  check(!order.exists() || (order.axes.size() <= TokenOrder::kMostAxes &&
                            order.axes[0].size.scalars.empty() && rows == TokenOrder::kBrickRows),
        "an order of tokens is impossible");
}

void validate(const Variant &variant) {
  auto checkFormulas = [&](const auto &ids) {
    for (FormulaId id : ids)
      checkIndex(id, variant.formulas.size());
  };
  const PlanShape &plan = variant.plan;
  checkFormulas(std::array{variant.rounds, variant.workspaceBytes, plan.bytes, plan.headTables,
                           plan.batchTables, plan.rows, plan.rowBytes, plan.listBytes});
  checkFormulas(plan.shapeKeys);
  checkFormulas(plan.valueKeys);
  checkFormulas(plan.listKeys);
  check(!variant.attends() || (variant.tiles.blockM > 0 && variant.tiles.blockN > 0),
        "a tile is empty");
  check(!variant.kernels.empty(), "a variant has no kernel");
  for (const Requirement &requirement : variant.requirements)
    checkFormulas(std::array{requirement.value});
  for (const Kernel &kernel : variant.kernels) {
    checkFormulas(std::array{kernel.blocks});
    check(kernel.clusterSize > 0, "a cluster is empty");
    for (auto [kind, source] : kernel.arguments)
      checkIndex(source, kind == Argument::Kind::TensorMap ? kernel.tensorMaps.size()
                                                           : variant.formulas.size());
    for (const auto &map : kernel.tensorMaps) {
      checkFormulas(std::array{map.address});
      checkFormulas(map.sizes);
      checkFormulas(map.box);
      checkFormulas(map.strides);
      check(map.elementBytes == 1 || map.elementBytes == 2 || map.elementBytes == 4,
            "a tensor map's elements are impossible");
    }
  }
}

void validate(const Bundle &bundle) {
  const Problem &problem = bundle.problem;
  auto isInput = [&](int32_t dtype) { return dtype == problem.dtype || isFloat8(dtype); };
  check(isDtype(problem.dtype) && problem.headDim > 0 && problem.vHeadDim > 0 &&
            (problem.listBlockQ == 0) == (problem.listBlockKv == 0) &&
            problem.quantize <= ATTNC_QUANTIZE_FP8 && isInput(problem.qDtype) &&
            isInput(problem.kvDtype),
        "its options are impossible");
  check(!bundle.variants.empty() && bundle.variants[0].direction == Direction::Forward,
        "it has no forward variant");
  for (const Parameter &parameter : bundle.parameters)
    check(isDtype(parameter.dtype) && parameter.sizes.size() <= 4, "a parameter is impossible");
  for (const Variant &variant : bundle.variants) {
    validateFormulas(variant.formulas, bundle.parameters.size());
    validateTerms(variant, bundle.parameters.size());
    validateOrder(variant.order, bundle.parameters.size());
    validate(variant);
  }
}

} // namespace

uint64_t hashBytes(std::string_view bytes, uint64_t seed) {
  for (char byte : bytes)
    seed = (seed ^ static_cast<uint8_t>(byte)) * 0x100000001B3;
  return seed;
}

std::string Bundle::serialize() const {
  Writer writer;
  Bundle copy = *this;
  writer(copy);
  Header header{{}, kBundleVersion, writer.bytes.size(), hashBytes(writer.bytes)};
  std::ranges::copy(kMagic, header.magic.begin());
  return std::string(reinterpret_cast<const char *>(&header), sizeof header) + writer.bytes;
}

Bundle Bundle::deserialize(std::string_view bytes) {
  if (bytes.empty() || !kMagic.starts_with(bytes.substr(0, kMagic.size())))
    fail(ATTNC_INVALID_BUNDLE, "this is not an attnc bundle");
  if (bytes.size() < sizeof(Header))
    fail(ATTNC_INVALID_BUNDLE, "the bundle is cut short inside its header");
  auto header = loadAs<Header>(bytes.data());
  if (header.version > kBundleVersion)
    fail(ATTNC_UNSUPPORTED, "the bundle has format version ", header.version,
         ", but this runtime reads up to ", kBundleVersion, "; use a newer attnc");
  Reader reader{bytes.substr(sizeof header), header.version};
  if (reader.rest.size() < header.payloadBytes)
    fail(ATTNC_INVALID_BUNDLE, "the bundle is cut short: it has ", reader.rest.size(), " of ",
         header.payloadBytes, " bytes after its header");
  check(header.version > 0 && reader.rest.size() == header.payloadBytes &&
            hashBytes(reader.rest) == header.checksum,
        "its checksum does not match");
  Bundle bundle;
  bundle.version = static_cast<int32_t>(header.version);
  reader(bundle);
  check(reader.rest.empty(), "bytes follow its end");
  validate(bundle);
  return bundle;
}

} // namespace attnc
