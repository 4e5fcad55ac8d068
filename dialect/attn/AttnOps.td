#ifndef ATTNC_ATTN_OPS
#define ATTNC_ATTN_OPS

include "mlir/IR/EnumAttr.td"
include "mlir/IR/OpBase.td"
include "mlir/IR/SymbolInterfaces.td"
include "mlir/Interfaces/InferIntRangeInterface.td"
include "mlir/Interfaces/InferTypeOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Attn_Dialect : Dialect {
  let name = "attn";
  let cppNamespace = "::attnc::attn";
  let summary = "An attention problem and its mask, score and sink functions";
  let description = [{
    A module holds the program's parameters, its functions and one `attn.problem`. Functions are
    scalar code without branches: `arith` and `math` ops, the ops here whose meaning differs from
    upstream's, and `scf.for`. A loop counts in i32 by 1, and its bounds are the same for all pairs.
    Every op is defined for every input. The dialect knows no GPU.
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect"];
  let hasConstantMaterializer = 1;
}

def Attn_Builtin : I32EnumAttr<"Builtin", "a property of the call or of the sequence", [
    I32EnumAttrCase<"Batch", 0, "batch">, I32EnumAttrCase<"Heads", 1, "heads">,
    I32EnumAttrCase<"KvHeads", 2, "kv_heads">, I32EnumAttrCase<"QLen", 3, "q_len">,
    I32EnumAttrCase<"KvLen", 4, "kv_len">, I32EnumAttrCase<"QStart", 5, "q_start">,
    I32EnumAttrCase<"KvStart", 6, "kv_start">, I32EnumAttrCase<"QOffset", 7, "q_offset">,
    I32EnumAttrCase<"KvOffset", 8, "kv_offset">,
    // For an order of tokens: the call's tokens before its grid, the number of its first frame, and
    // its frames. The last is 1 only where a schedule knows that both rows lie in their grids.
    I32EnumAttrCase<"QBefore", 9, "q_before">, I32EnumAttrCase<"KvBefore", 10, "kv_before">,
    I32EnumAttrCase<"QFirstFrame", 11, "q_first_frame">,
    I32EnumAttrCase<"KvFirstFrame", 12, "kv_first_frame">,
    I32EnumAttrCase<"QFrames", 13, "q_frames">, I32EnumAttrCase<"KvFrames", 14, "kv_frames">,
    I32EnumAttrCase<"InGrids", 15, "in_grids">]> {
  let cppNamespace = "::attnc::attn";
}

def Attn_Axis : I32EnumAttr<"Axis", "an axis of the score matrix", [
    I32EnumAttrCase<"Q", 0, "q">, I32EnumAttrCase<"Kv", 1, "kv">]> {
  let cppNamespace = "::attnc::attn";
}

def Attn_Access : I32EnumAttr<"Access", "how a load's address moves across a tile", [
    I32EnumAttrCase<"Rows", 0, "rows">, I32EnumAttrCase<"Table", 1, "table">]> {
  let cppNamespace = "::attnc::attn";
}

def Attn_Weighing : I32EnumAttr<"Weighing", "how a pair's weight follows from a score's results", [
    // The softmax of a logit. If it is gated, a second result then multiplies it.
    I32EnumAttrCase<"Softmax", 0, "softmax">, I32EnumAttrCase<"Gated", 1, "gated">,
    // The second result, over the row's sum of the first, which is not negative.
    I32EnumAttrCase<"Normalized", 2, "normalized">,
    // The only result.
    I32EnumAttrCase<"Unnormalized", 3, "unnormalized">]> {
  let cppNamespace = "::attnc::attn";
}

class Attn_Op<string mnemonic, list<Trait> traits = []> : Op<Attn_Dialect, mnemonic, traits>;
defvar InfersRange = DeclareOpInterfaceMethods<InferIntRangeInterface, ["inferResultRanges"]>;
defvar UsesSymbol = DeclareOpInterfaceMethods<SymbolUserOpInterface>;
defvar InModule = HasParent<"::mlir::ModuleOp">;

//===-- Declarations ----------------------------------------------------------------------------===//

def Attn_ProblemOp : Attn_Op<"problem", [InModule]> {
  let summary = "The attention that the functions modify";
  let description = [{
    `int8` quantises Q and K, and `fp8` with it P and V. `e4m3_q`, `e4m3_kv` and `e5m2_kv` are the
    caller's, and with `token_scales` each row of K and V has its own scale. With
    `scaled_rows` they are the rows of runtime/ScaledRow.h.
  }];
  let arguments = (ins TypeAttrOf<AnyTypeOf<[F16, BF16, F32]>>:$dtype,
                       ConfinedAttr<I64Attr, [IntPositive]>:$head_dim,
                       ConfinedAttr<I64Attr, [IntPositive]>:$v_head_dim, UnitAttr:$packed,
                       OptionalAttr<ConfinedAttr<DenseI64ArrayAttr, [DenseArrayCount<2>,
                           DenseArrayStrictlyPositive<DenseI64ArrayAttr>]>>:$list_block,
                       UnitAttr:$dropout, UnitAttr:$backward, UnitAttr:$deterministic,
                       UnitAttr:$paged, UnitAttr:$decode, UnitAttr:$int8, UnitAttr:$fp8,
                       UnitAttr:$e4m3_q, UnitAttr:$e4m3_kv, UnitAttr:$e5m2_kv,
                       UnitAttr:$token_scales, UnitAttr:$scaled_rows, UnitAttr:$max_scores);
  let assemblyFormat = [{
    $dtype `head_dim` $head_dim `v_head_dim` $v_head_dim (`packed` $packed^)?
    (`list_block` $list_block^)? (`dropout` $dropout^)? (`backward` $backward^)?
    (`deterministic` $deterministic^)? (`paged` $paged^)? (`decode` $decode^)?
    (`int8` $int8^)? (`fp8` $fp8^)? (`e4m3_q` $e4m3_q^)? (`e4m3_kv` $e4m3_kv^)?
    (`e5m2_kv` $e5m2_kv^)? (`token_scales` $token_scales^)?
    (`scaled_rows` $scaled_rows^)? (`max_scores` $max_scores^)? attr-dict
  }];
}

def Attn_ScalarOp : Attn_Op<"scalar", [InModule, Symbol]> {
  let summary = "A run-time scalar";
  let arguments = (ins SymbolNameAttr:$sym_name, TypeAttrOf<AnyTypeOf<[I1, I32, F32, F64]>>:$type,
                       OptionalAttr<F64Attr>:$fallback, UnitAttr:$learned);
  let assemblyFormat = [{
    (`learned` $learned^)? $sym_name `:` $type (`default` $fallback^)? attr-dict
  }];
}

def Attn_TensorOp : Attn_Op<"tensor", [InModule, Symbol]> {
  let summary = "A captured tensor";
  let description = [{
    Each size is an integer or a name: a built-in's, or one that the bound tensor defines.
    The one `internal` tensor is the table of block lists, which a generated kernel fills for
    each sequence and head. A `learned` tensor or scalar gets a gradient.
  }];
  let arguments = (ins SymbolNameAttr:$sym_name,
                       TypeAttrOf<AnyTypeOf<[I1, I8, I32, I64, F16, BF16, F32, F64]>>:$type,
                       ArrayAttr:$sizes, UnitAttr:$internal, UnitAttr:$learned);
  let assemblyFormat = [{
    (`internal` $internal^)? (`learned` $learned^)? $sym_name `:` $type $sizes attr-dict
  }];
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    /// The type of a loaded element: 16-bit floats and bytes widen to 32 bits.
    ::mlir::Type getLoadedType();
    std::optional<int64_t> getConstantSize(unsigned dimension);
  }];
}

//===-- Functions -------------------------------------------------------------------------------===//

class Attn_FunctionOp<string mnemonic>
    : Attn_Op<mnemonic, [InModule, IsolatedFromAbove, SingleBlock, InfersRange]> {
  let regions = (region SizedRegion<1>:$code);
  let assemblyFormat = "attr-dict-with-keyword $code";
  let hasRegionVerifier = 1;
}

def Attn_MaskOp : Attn_FunctionOp<"mask"> {
  let summary = "(b, h, q, kv: i32) -> i1, true where the pair is visible";
}

def Attn_ScoreOp : Attn_FunctionOp<"score"> {
  let summary = "(b, h, q, kv: i32, s: f32) -> f32, the pair's logit";
  let description = [{
    `s` is the dot product times the scale times `input_factor`, and the logit is the result times
    `output_factor`. A schedule folds both factors into multiplications that it does anyway.
    After `attn-differentiate`, the first result's slopes follow it.

    With a `weighing` other than the softmax, that pass also adds two arguments: the gradients of
    the first and of the second result, or for a single result an unused one and its gradient. The
    slopes are then whole gradients, and a second result stays the last.
  }];
  let arguments = (ins DefaultValuedOptionalAttr<F32Attr, "1.0f">:$input_factor,
                       DefaultValuedOptionalAttr<F32Attr, "1.0f">:$output_factor,
                       DefaultValuedAttr<Attn_Weighing, "Weighing::Softmax">:$weighing);
  let assemblyFormat = "($weighing^)? attr-dict-with-keyword $code";
}

def Attn_SinkOp : Attn_FunctionOp<"sink"> {
  let summary = "(b, h: i32) -> f32 or (b, h, q: i32) -> f32, one more logit in each row's softmax";
}

def Attn_SummaryOp : Attn_FunctionOp<"summary"> {
  let summary = "(b, h, q, kv: i32) -> i64..., the mask's values that follow one axis only";
  let description = [{
    The plan takes the minimum and the maximum of each result over every tile along `axis`, and
    passes them to `attn.mask_bounds`.
  }];
  let arguments = (ins Attn_Axis:$axis);
  let assemblyFormat = "$axis attr-dict-with-keyword $code";
}

def Attn_MaskBoundsOp : Attn_FunctionOp<"mask_bounds"> {
  let summary = "(b, h, q_first, kv_first, q_last, kv_last: i32, summaries: i64...) -> (i1, i1)";
  let description = [{
    The mask over a box of pairs. The first result is true only if every pair is visible, and the
    second is false only if none is. Summaries come as minimum and maximum, those along q first.
  }];
}

def Attn_ScoreBoundsOp : Attn_FunctionOp<"score_bounds"> {
  let summary = "(b, h, q_first, kv_first, q_last, kv_last: i32) -> i1";
  let description = [{
    True only if each of the score's loads that is marked `saturates` reads one element over the
    whole box.
  }];
}

def Attn_FaultsOp : Attn_FunctionOp<"faults"> {
  let summary = "(b, h, q, kv: i32, s: f32) -> (i32, i32, i32), why a function is undefined";
  let description = [{
    The results are for the mask, for the score where the mask holds, and for the sink. Each is 0, or
    counts the `messages` from 1.
  }];
  let arguments = (ins StrArrayAttr:$messages);
}

def Attn_YieldOp : Attn_Op<"yield", [Pure, Terminator]> {
  let summary = "A function's results";
  let arguments = (ins Variadic<AnyType>:$values);
  let assemblyFormat = "$values attr-dict `:` type($values)";
}

//===-- Reading parameters ----------------------------------------------------------------------===//

def Attn_BuiltinOp : Attn_Op<"builtin", [Pure, InfersRange]> {
  let summary = "A built-in size or position";
  let arguments = (ins Attn_Builtin:$which);
  let results = (outs I32:$result);
  let assemblyFormat = "$which attr-dict";
}

def Attn_ReadOp : Attn_Op<"read", [Pure, UsesSymbol]> {
  let summary = "A scalar's value";
  let arguments = (ins FlatSymbolRefAttr:$scalar, OptionalAttr<I64Attr>:$slope);
  let results = (outs AnyTypeOf<[I1, I32, F32, F64]>:$result);
  let assemblyFormat = "$scalar (`slope` $slope^)? attr-dict `:` type($result)";
}

def Attn_SizeOp : Attn_Op<"size", [Pure, UsesSymbol, InfersRange]> {
  let summary = "One size of the bound tensor";
  let arguments = (ins FlatSymbolRefAttr:$tensor, I64Attr:$dimension);
  let results = (outs I64:$result);
  let assemblyFormat = "$tensor `[` $dimension `]` attr-dict";
}

def Attn_LoadOp : Attn_Op<"load", [Pure, UsesSymbol]> {
  let summary = "A captured tensor's element";
  let description = [{
    A negative index counts from the end, and a dimension of size 1 takes any index. Another index
    outside the tensor gives 0, which `attn.faults` counts as undefined.
    `slope` says which of the function's results is its slope by this element. The other attributes
    are findings of `attn-classify-loads`. None changes the meaning.
  }];
  let arguments = (ins FlatSymbolRefAttr:$tensor, Variadic<I64>:$indices,
                       OptionalAttr<Attn_Access>:$access,
                       UnitAttr:$saturates, UnitAttr:$diagonal, OptionalAttr<I64Attr>:$slope);
  let results = (outs AnyTypeOf<[I1, I32, I64, F32, F64]>:$result);
  let assemblyFormat = [{
    ($access^)? (`saturates` $saturates^)? (`diagonal` $diagonal^)? $tensor `[` $indices `]`
    (`slope` $slope^)? attr-dict `:` type($result)
  }];
}

def Attn_FetchOp : Attn_Op<"fetch", [Pure, UsesSymbol]> {
  let summary = "An `attn.load` whose indices have been wrapped and compared with the sizes";
  let description = [{ Reads 0, and touches no memory, unless `inside` holds. }];
  let arguments = (ins FlatSymbolRefAttr:$tensor, I1:$inside, Variadic<I64>:$indices,
                       OptionalAttr<Attn_Access>:$access,
                       UnitAttr:$saturates, UnitAttr:$diagonal, OptionalAttr<I64Attr>:$slope);
  let results = (outs AnyTypeOf<[I1, I32, I64, F32, F64]>:$result);
  let assemblyFormat = [{
    ($access^)? (`saturates` $saturates^)? (`diagonal` $diagonal^)? $tensor `[` $indices `]`
    `if` $inside (`slope` $slope^)? attr-dict `:` type($result)
  }];
}

def Attn_TupleItemOp : Attn_Op<"tuple_item", [Pure, AllTypesMatch<["item", "result"]>]> {
  let summary = "`item` itself, which `index` chose from a tuple; undefined if that is outside it";
  let arguments = (ins AnyType:$item, I64:$index, I64Attr:$size);
  let results = (outs AnyType:$result);
  let assemblyFormat = "$item `at` $index `of` $size attr-dict `:` type($result)";
}

//===-- Slopes by what a loop reads -------------------------------------------------------------===//

def Attn_StepOp : Attn_Op<"step", [Pure, InfersRange]> {
  let summary = "Any one step of a loop, from 0 to below `count`";
  let description = [{
    A loop that reads a learned parameter has another element and another slope at each step. So
    `attn-differentiate` copies its body out, with this as the counter. Whoever sums a gradient
    runs through the steps that the slope depends on. `id` tells a function's steps apart.
  }];
  let arguments = (ins I64Attr:$id, ConfinedAttr<I32Attr, [IntPositive]>:$count);
  let results = (outs I32:$result);
  let assemblyFormat = "$id `of` $count attr-dict";
}

def Attn_AtStepOp : Attn_Op<"at_step", [Pure]> {
  let summary = "`slope` itself, as that by a learned read at one step of a loop";
  let description = [{
    It keeps the read alive, and makes the slope count once for each step even if all are alike.
  }];
  let arguments = (ins F32:$slope, AnyTypeOf<[F32, F64]>:$read, I32:$step);
  let results = (outs F32:$result);
  let assemblyFormat = "$slope `by` $read `at` $step attr-dict `:` type($read)";
}

//===-- Arithmetic as Python does it ------------------------------------------------------------===//

class Attn_BinaryOp<string mnemonic, TypeConstraint type>
    : Attn_Op<mnemonic, [Pure, SameOperandsAndResultType]> {
  let arguments = (ins type:$lhs, type:$rhs);
  let results = (outs type:$result);
  let assemblyFormat = "$lhs `,` $rhs attr-dict `:` type($result)";
  let hasFolder = 1;
}

def Attn_FloorDivOp : Attn_BinaryOp<"floordiv", AnyTypeOf<[I64, F32, F64]>> {
  let summary = "Division rounded down; an integer divided by 0 gives 0";
}

def Attn_ModOp : Attn_BinaryOp<"mod", AnyTypeOf<[I64, F32, F64]>> {
  let summary = "The remainder, with the divisor's sign; an integer modulo 0 gives 0";
}

def Attn_ShlOp : Attn_BinaryOp<"shl", I64> {
  let summary = "Left shift; a count outside 0 to 63 shifts every bit out";
}

def Attn_ShrOp : Attn_BinaryOp<"shr", I64> {
  let summary = "Arithmetic right shift; a count outside 0 to 63 shifts every bit out";
}

def Attn_ToIntOp : Attn_Op<"to_int", [Pure]> {
  let summary = "Rounds towards 0 and saturates; NaN gives 0";
  let arguments = (ins AnyTypeOf<[F32, F64]>:$operand);
  let results = (outs I64:$result);
  let assemblyFormat = "$operand attr-dict `:` type($operand)";
  let hasFolder = 1;
}

def Attn_SigmoidOp : Attn_Op<"sigmoid", [Pure, SameOperandsAndResultType]> {
  let summary = "1 / (1 + exp(-x))";
  let arguments = (ins AnyTypeOf<[F32, F64]>:$operand, UnitAttr:$approximate);
  let results = (outs AnyTypeOf<[F32, F64]>:$result);
  let assemblyFormat = "(`approximate` $approximate^)? $operand attr-dict `:` type($result)";
}

def Attn_StopGradientOp : Attn_Op<"stop_gradient", [Pure, SameOperandsAndResultType]> {
  let summary = "`operand` itself, with a slope of 0";
  let arguments = (ins AnyTypeOf<[F32, F64]>:$operand);
  let results = (outs AnyTypeOf<[F32, F64]>:$result);
  let assemblyFormat = "$operand attr-dict `:` type($result)";
}

def Attn_DistanceOp : Attn_Op<"distance", [Pure]> {
  let summary = "float(kv - from), to within one rounding";
  let description = [{
    `from` is the same along a row, so a schedule converts one difference for each row and adds the
    columns' small constant steps as floats.
  }];
  let arguments = (ins I32:$kv, I32:$from);
  let results = (outs F32:$result);
  let assemblyFormat = "$kv `,` $from attr-dict";
}

//===-- Orders of tokens ------------------------------------------------------------------------===//

def Attn_BitsOp : Attn_Op<"bits", [Pure, InfersRange]> {
  let summary = "`count` bits of a function's `q` or `kv`, from bit `first` on";
  let description = [{
    In a program with an order of tokens, those arguments are rows, and their bits say where a token
    lies in its brick. Tiles are then aligned to their size, so a schedule takes the bits of what a
    thread's columns share once, and adds those of the columns' constant steps. Bits that reach up to
    bit 29 must be the same throughout a tile.
  }];
  let arguments = (ins I32:$row, ConfinedAttr<I32Attr, [IntNonNegative, IntMaxValue<29>]>:$first,
                       ConfinedAttr<I32Attr, [IntPositive, IntMaxValue<30>]>:$count);
  let results = (outs I32:$result);
  let assemblyFormat = "$count `of` $row `from` $first attr-dict";
}

#endif
