#ifndef ATTNC_TILE_OPS
#define ATTNC_TILE_OPS

include "dialect/tile/TileTypes.td"
include "mlir/IR/SymbolInterfaces.td"
include "mlir/Interfaces/InferTypeOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

class Tile_Op<string mnemonic, list<Trait> traits = []> : Op<Tile_Dialect, mnemonic, traits>;
// Synchronisation orders the memory accesses around it, so it counts as reading and writing.
defvar Orders = MemoryEffects<[MemRead, MemWrite]>;
defvar Later = DefaultValuedOptionalAttr<I64Attr, "0">;
defvar Tile_Scalar = AnyTypeOf<[I8, I32, I64, F16, BF16, F32]>;

//===-- Structure -----------------------------------------------------------------------------===//

def Tile_KernelOp : Tile_Op<"kernel", [IsolatedFromAbove, NoTerminator, SingleBlock, Symbol]> {
  let summary = "A kernel: its arguments, shared memory and roles";
  let description = [{
    Becomes a PTX `.entry`. Roles take the block's warps in order. Barriers are initialised before
    any role starts. `residents` blocks must fit one multiprocessor, and blocks are launched in
    clusters of `cluster_size`. The kernel may use what sm_80 has, and the `instructions` that it
    lists. Without those that an op only prefers, such as `stmatrix`, it is lowered in another way.

    A kernel that `awaits_caller` sets itself up, and then each role starts with
    `tile.await_previous_kernel`. It may therefore overlap whatever the caller enqueued before it.
  }];
  let arguments = (ins SymbolNameAttr:$sym_name, DefaultValuedOptionalAttr<I64Attr, "1">:$residents,
                       DefaultValuedOptionalAttr<I64Attr, "1">:$cluster_size,
                       DefaultValuedOptionalAttr<Tile_InstructionsAttr,
                                                 "Instructions::None">:$instructions,
                       UnitAttr:$awaits_caller);
  let regions = (region SizedRegion<1>:$code);
  let assemblyFormat = "$sym_name (`uses` $instructions^)? attr-dict-with-keyword $code";
  let hasRegionVerifier = 1;
  let extraClassDeclaration = [{
    int64_t getThreads();
    bool mayUse(Instructions wanted) { return bitEnumContainsAll(getInstructions(), wanted); }
  }];
}

def Tile_RoleOp : Tile_Op<"role", [HasParent<"KernelOp">, NoTerminator, SingleBlock,
                                   RecursiveMemoryEffects]> {
  let summary = "Code run by `groups` groups of `warps` warps; the argument is the group's index";
  let description = [{
    `registers` becomes `setmaxnreg`, so roles that share a warpgroup must agree on it.

    A role that `guesses` starts before the wait of a kernel that `awaits_caller`. It may load what
    is still being written, so it only prefetches. Its loads are `ld.relaxed`, which leaves nothing
    stale in L1 for the others.
  }];
  let arguments = (ins StrAttr:$title, ConfinedAttr<I64Attr, [IntPositive]>:$groups,
                       ConfinedAttr<I64Attr, [IntPositive]>:$warps,
                       OptionalAttr<I64Attr>:$registers, UnitAttr:$guesses);
  let regions = (region SizedRegion<1>:$code);
  let assemblyFormat = [{
    $title `groups` $groups `warps` $warps (`registers` $registers^)? attr-dict-with-keyword $code
  }];
  let hasRegionVerifier = 1;
}

def Tile_AllocOp : Tile_Op<"alloc", [HasParent<"KernelOp">]> {
  let summary = "Shared memory for the life of the block";
  let arguments = (ins StrAttr:$title);
  let results = (outs Res<AnyTypeOf<[Tile_BufferType, Tile_WordsType, Tile_BarriersType]>, "",
                          [MemAlloc]>:$result);
  let assemblyFormat = "$title attr-dict `:` type($result)";
}

def Tile_BlockIdOp : Tile_Op<"block_id", [Pure]> {
  let summary = "`%ctaid.x`";
  let results = (outs I32:$result);
  let assemblyFormat = "attr-dict";
}

def Tile_FaultWordOp : Tile_Op<"fault_word", [Pure]> {
  let summary = "The address of the module's `.global` i64 in which kernels record a fault";
  let results = (outs I64:$result);
  let assemblyFormat = "attr-dict";
}

def Tile_NanRowOp : Tile_Op<"nan_row", [Pure]> {
  let summary = "The address of `kBytes` of `.global` memory that are NaN in every float type";
  let results = (outs I64:$result);
  let assemblyFormat = "attr-dict";
  let extraClassDeclaration = [{
    /// The widest row of K.
    static constexpr int64_t kBytes = 576 * 4;
  }];
}

//===-- Synchronisation -----------------------------------------------------------------------===//

def Tile_ArriveOp : Tile_Op<"arrive", [Orders]> {
  let summary = "`mbarrier.arrive`, once for each warp of the group, if `condition` holds";
  let arguments = (ins Tile_BarriersType:$barriers, I32:$index, I1:$condition);
  let assemblyFormat = [{
    $barriers `[` $index `]` `if` $condition attr-dict `:` qualified(type($barriers))
  }];
}

def Tile_AwaitOp : Tile_Op<"await", [Orders]> {
  let summary = "`mbarrier.try_wait.parity` until the phase of this parity has completed";
  let description = [{ On a fresh barrier, parity 1 counts as completed. }];
  let arguments = (ins Tile_BarriersType:$barriers, I32:$index, I32:$parity);
  let assemblyFormat = [{
    $barriers `[` $index `]` `parity` $parity attr-dict `:` qualified(type($barriers))
  }];
}

def Tile_SyncOp : Tile_Op<"sync", [Orders]> {
  let summary = "`bar.sync` of `warps` warps on a named barrier, or `bar.arrive` if `passing`";
  let arguments = (ins I32:$id, I64Attr:$warps, UnitAttr:$passing);
  let assemblyFormat = "(`passing` $passing^)? $id `warps` $warps attr-dict";
}

def Tile_AwaitPreviousKernelOp : Tile_Op<"await_previous_kernel", [Orders]> {
  let summary = "`griddepcontrol.wait`: what the previous kernel wrote is visible from here on";
  let assemblyFormat = "attr-dict";
}

def Tile_StartNextKernelOp : Tile_Op<"start_next_kernel", [Orders]> {
  let summary = "`griddepcontrol.launch_dependents`: the next kernel may start its set-up";
  let assemblyFormat = "attr-dict";
}

//===-- Tiles in memory -----------------------------------------------------------------------===//

def Tile_CopyOp : Tile_Op<"copy", [Orders, AttrSizedOperandSegments]> {
  let summary = "`cp.async.bulk.tensor` of one stage, which arrives on a barrier when it lands";
  let description = [{
    Rows and columns past the tensor map's sizes give zeros. That is also how a copy stops at the
    end of a packed sequence: its map has a row dimension that ends where the sequence does. Such a
    map has a `fifth` coordinate, which is constant. The map's elements have the size of the buffer's.
    A map of bricks has a box along all of `row`, `head` and `batch`, and takes `offset` as its fifth.
    What is read only `once` is the first to leave L2.
  }];
  let arguments = (ins Tile_TensorMapType:$map, I32:$row, I32:$head, I32:$batch,
                       Tile_BufferType:$buffer, I32:$stage, Tile_BarriersType:$barriers,
                       I32:$index, Optional<I32>:$column, OptionalAttr<I32Attr>:$fifth,
                       UnitAttr:$once, Optional<I32>:$offset);
  let assemblyFormat = [{
    $map `[` $row `,` $head `,` $batch (`,` $offset^)? `]` (`from` $column^)? `to` $buffer `[` $stage `]`
    `signals` $barriers `[` $index `]` attr-dict `:` qualified(type($buffer)) `,` qualified(type($barriers))
  }];
  let hasVerifier = 1;
}

def Tile_CopyRunsOp : Tile_Op<"copy_runs", [Orders]> {
  let summary = "Like `tile.copy`, but with a `cp.async.bulk.tensor` for each run of rows";
  let description = [{
    Lane `i` says where the stage's run `i` starts. `run` is the map's box, a multiple of 8 that
    divides the stage's rows.
  }];
  let arguments = (ins Tile_TensorMapType:$map, Tile_RegType:$rows, I32:$head, Tile_RegType:$batches,
                       Tile_BufferType:$buffer, I32:$stage, Tile_BarriersType:$barriers,
                       I32:$index, I32:$column, I32:$run, UnitAttr:$once);
  let assemblyFormat = [{
    $map `[` $rows `,` $head `,` $batches `]` `from` $column `by` $run `to` $buffer `[` $stage `]`
    `signals` $barriers `[` $index `]` attr-dict `:` qualified(type($rows)) `,`
    qualified(type($batches)) `,` qualified(type($buffer)) `,` qualified(type($barriers))
  }];
  let hasVerifier = 1;
}

def Tile_PrefetchOp : Tile_Op<"prefetch", [Orders, AttrSizedOperandSegments]> {
  let summary = "`cp.async.bulk.prefetch.tensor`: brings what a copy will read into L2";
  let arguments = (ins Tile_TensorMapType:$map, I32:$row, I32:$head, I32:$batch,
                       Tile_BufferType:$buffer, Optional<I32>:$column, OptionalAttr<I32Attr>:$fifth,
                       Optional<I32>:$offset);
  let assemblyFormat = [{
    $map `[` $row `,` $head `,` $batch (`,` $offset^)? `]` (`from` $column^)? `for` $buffer attr-dict `:` qualified(type($buffer))
  }];
}

def Tile_CopyRowsOp : Tile_Op<"copy_rows", [Orders]> {
  let summary = "One committed group of `cp.async`, by which all the warps fill a stage";
  let description = [{
    Row `r` of the stage is row `r % 2^bits` of matrix `r / 2^bits`. Whatever lies past `rows`,
    `columns` or `matrices` gives zeros and is not read. The warps must synchronise between the stage's last
    use and this, and again between `tile.await_copies` and the next use.
  }];
  let arguments = (ins I64:$address, I64:$row_bytes, I32:$rows, I32:$columns, I32:$bits,
                       I64:$matrix_bytes, I32:$matrices, Tile_BufferType:$buffer, I32:$stage);
  let results = (outs Tile_CopyTokenType:$token);
  let assemblyFormat = [{
    $rows `by` $columns `from` $address `every` $row_bytes `,` $matrices `of` $bits `every`
    $matrix_bytes `to` $buffer `[` $stage `]` attr-dict `:` qualified(type($buffer))
  }];
}

def Tile_GatherRowsOp : Tile_Op<"gather_rows", [Orders, AttrSizedOperandSegments]> {
  let summary = "One committed group of `cp.async`, which fills a stage from an address for each row";
  let description = [{
    Each warp takes a run of rows, whose addresses its lanes hold in order; `tile::GatherLayout`
    says how many. An address of 0 gives zeros, and so do the columns from `columns` on. Addresses
    are multiples of 16, or of 8 for 8-bit elements that are not `aligned`.

    Without a barrier, it is awaited like `tile.copy_rows`. With one, each warp arrives once its
    rows have landed, and a `tile.fence_proxy` must follow the wait.

    If it `widens`, memory holds that 8-bit `format`, which `ld.global` and `st.shared` take through
    registers. There each row may be multiplied by its entry of `scales`, in f32, and is then
    rounded once. The scale of a row of zeros must be finite.

    With `scaled_columns`, the rows hold their own scales, as in runtime/ScaledRow.h, and are read up
    to that column. An address is then `scaled_columns - columns` bytes into its row. That must be
    a constant if it is read past the values.
  }];
  let arguments = (ins Tile_RegType:$addresses, I32:$columns, Tile_BufferType:$buffer, I32:$stage,
                       Optional<Tile_BarriersType>:$barriers, Optional<I32>:$index,
                       OptionalAttr<TypeAttrOf<AnyTypeOf<[F8E4M3FN, F8E5M2]>>>:$format,
                       Optional<Tile_RegType>:$scales,
                       DefaultValuedOptionalAttr<I64Attr, "0">:$scaled_columns,
                       UnitAttr:$aligned);
  let results = (outs Tile_CopyTokenType:$token);
  let assemblyFormat = [{
    (`widens` $format^)? $columns `from` $addresses (`times` $scales^ `:` qualified(type($scales)))?
    `to` $buffer `[` $stage `]`
    (`signals` $barriers^ `[` $index `]` `:` qualified(type($barriers)))? attr-dict `with`
    qualified(type($addresses)) `,` qualified(type($buffer))
  }];
  let hasVerifier = 1;
}

def Tile_WidenOp : Tile_Op<"widen", [Orders]> {
  let summary = "Converts a stage of 8-bit floats to one of 16, through registers";
  let description = [{
    A row may be multiplied by an f32 of `scales`, which has a word for each row of each stage of
    `bytes`, or one for each of its equal `groups` of columns. It is then rounded once.
    `tile.matmul` needs a fence after it.
  }];
  let arguments = (ins Tile_BufferType:$bytes, I32:$bytes_stage, Tile_BufferType:$buffer, I32:$stage,
                       Optional<Tile_WordsType>:$scales,
                       DefaultValuedOptionalAttr<ConfinedAttr<I64Attr, [IntPositive]>, "1">:$groups);
  let assemblyFormat = [{
    $bytes `[` $bytes_stage `]` (`times` $scales^ `:` qualified(type($scales)))? `to` $buffer
    `[` $stage `]` attr-dict `from` qualified(type($bytes)) `,` qualified(type($buffer))
  }];
  let hasVerifier = 1;
}

def Tile_FenceProxyOp : Tile_Op<"fence_proxy", [Orders]> {
  let summary = "`fence.proxy.async`: MMAs and copies see what threads have written";
  let description = [{
    That is the gathered rows awaited before this, and the group's own operands and staged sums.
  }];
  let assemblyFormat = "attr-dict";
}

def Tile_AwaitCopiesOp : Tile_Op<"await_copies", [Orders]> {
  let summary = "`cp.async.wait_group` until a copy has landed, or without a token all of them";
  let description = [{ `later` is as in `tile.wait`. }];
  let arguments = (ins Optional<Tile_CopyTokenType>:$token, Later:$later);
  let assemblyFormat = "(`until` $token^)? (`later` $later^)? attr-dict";
}

// From stages of 16 rows, each warp loads its own, from `stage` on. Warps for which the buffer has
// none load its last.
def Tile_LoadOperandOp : Tile_Op<"load_operand", [MemoryEffects<[MemRead]>]> {
  let summary = "`ldmatrix` of a stage, to serve as the left operand of MMAs";
  let description = [{ A `transposed` one gives the stage's columns as rows, and may be of f32. }];
  let arguments = (ins Tile_BufferType:$buffer, I32:$stage, UnitAttr:$transposed);
  let results = (outs Tile_RegType:$result);
  let assemblyFormat = [{
    $buffer `[` $stage `]` attr-dict `:` qualified(type($buffer)) `->` qualified(type($result))
  }];
  let hasVerifier = 1;
}

def Tile_StoreOperandOp : Tile_Op<"store_operand", [Orders]> {
  let summary = "`stmatrix` of a tile to a stage; `tile.matmul` needs a fence after it";
  let arguments = (ins Tile_RegType:$tile, Tile_BufferType:$buffer, I32:$stage);
  let assemblyFormat = [{
    $tile `to` $buffer `[` $stage `]` attr-dict `:` qualified(type($tile)) `,`
    qualified(type($buffer))
  }];
  let hasVerifier = 1;
}

def Tile_LoadRowsOp : Tile_Op<"load_rows", [MemoryEffects<[MemRead]>]> {
  let summary = "Vector `ld.global` of consecutive elements from each row's address";
  let description = [{
    Rows that are not `valid` give zeros. Addresses are aligned to two elements. The elements that
    follow each row are prefetched into L2, since the next tile is likely to want them. With
    `columns`, a multiple of 8, those from there on give zeros too.
  }];
  let arguments = (ins Tile_RegType:$addresses, Tile_RegType:$valid, Optional<I32>:$columns);
  let results = (outs Tile_RegType:$result);
  let assemblyFormat = [{
    $addresses `if` $valid (`columns` $columns^)? attr-dict `:` functional-type(operands, results)
  }];
  let hasVerifier = 1;
}

def Tile_StoreRowsOp : Tile_Op<"store_rows", [MemoryEffects<[MemWrite]>]> {
  let summary = "Vector `st.global` of each `valid` row of a float tile to its address";
  let description = [{
    Addresses are aligned to 16 bytes. Each warp regroups 16-bit rows in its share of
    `staging`: 512 bytes give 16-byte stores, and 256 give 8-byte ones. Only the first `columns`
    are stored. A tile of f32 that `adds` does so by `red.global`.
  }];
  let arguments = (ins Tile_RegType:$tile, Tile_RegType:$addresses, Tile_RegType:$valid,
                       Tile_WordsType:$staging, I64Attr:$columns, UnitAttr:$adds);
  let assemblyFormat = [{
    (`adds` $adds^)? $columns `of` $tile `to` $addresses `if` $valid `through` $staging attr-dict `:` type(operands)
  }];
  let hasVerifier = 1;
  let extraClassDeclaration = [{ int64_t getStagingBytesPerWarp(); }];
}

def Tile_StoreSumsOp : Tile_Op<"store_sums", [Orders]> {
  let summary = "`st.global` of an f32 tile, in the order in which threads hold it";
  let description = [{
    Only `tile.load_sums` can read the result. Each 64 x 64 elements take `kSumsBlockBytes`, and
    a narrower tile less in proportion. Each 64 rows start `band_bytes` after the last. A tile that
    `adds` does so by `red.global`.
  }];
  let arguments = (ins Tile_RegType:$tile, I64:$address, I64Attr:$band_bytes, UnitAttr:$adds);
  let assemblyFormat = [{
    (`adds` $adds^)? $tile `to` $address `bands` $band_bytes attr-dict `from` qualified(type($tile))
  }];
  let hasVerifier = 1;
}

def Tile_StageSumsOp : Tile_Op<"stage_sums", [Orders]> {
  let summary = "`st.shared` of a block of sums to the group's share of `staging`, once that is free";
  let arguments = (ins Tile_RegType:$tile, Tile_WordsType:$staging);
  let assemblyFormat = [{
    $tile `in` $staging attr-dict `:` qualified(type($tile)) `,` qualified(type($staging))
  }];
  let hasVerifier = 1;
}

def Tile_SendSumsOp : Tile_Op<"send_sums", [Orders]> {
  let summary = "`cp.reduce.async.bulk`: adds the group's staged sums, after a fence, to a block";
  let description = [{
    Only the first `columns` are added, which must be a multiple of 8.
  }];
  let arguments = (ins Tile_WordsType:$staging, I32:$columns, I64:$address, I1:$condition);
  let assemblyFormat = [{
    $columns `of` $staging `to` $address `if` $condition attr-dict `:` qualified(type($staging))
  }];
  let extraClassDeclaration = [{
    /// The group's share of `staging`.
    int64_t getBlockBytes();
  }];
}

def Tile_LoadSumsOp : Tile_Op<"load_sums", [MemoryEffects<[MemRead]>]> {
  let summary = "`ld.global` of 64 rows that `tile.store_sums` left";
  let arguments = (ins I64:$address);
  let results = (outs Tile_RegType:$result);
  let assemblyFormat = "$address attr-dict `:` qualified(type($result))";
  let hasVerifier = 1;
}

//===-- MMAs ----------------------------------------------------------------------------------===//

// A right operand of one panel of 16-bit floats may have the rows of several stages, as in
// `tile.mma`.
def Tile_MatmulOp : Tile_Op<"matmul", [Orders, AttrSizedOperandSegments]> {
  let summary = "One committed group of `wgmma.mma_async`: lhs x rhs + accumulator";
  let description = [{
    The left operand is a register tile or a stage. The stages are read until `tile.wait`. With a
    `panel`, an operand is just those 64 columns of its stage; a left one is then also transposed.
    The accumulator may be the previous MMA, still in flight.

    8-bit operands need `transpose_rhs`, and i8 sums in i32. Against a register tile, the stage has
    each 16 columns in the order of `tile::permutedColumn`.
  }];
  let arguments = (ins AnyTypeOf<[Tile_RegType, Tile_BufferType]>:$lhs, Optional<I32>:$lhs_stage,
                       Optional<I32>:$lhs_panel, Tile_BufferType:$rhs, I32:$rhs_stage,
                       Optional<I32>:$rhs_panel, UnitAttr:$transpose_rhs,
                       Optional<AnyTypeOf<[Tile_RegType, Tile_PendingType]>>:$accumulator);
  let results = (outs Tile_PendingType:$result);
  let assemblyFormat = [{
    $lhs (`[` $lhs_stage^ `]`)? (`panel` $lhs_panel^)? `,` $rhs `[` $rhs_stage `]`
    (`panel` $rhs_panel^)? (`transposed` $transpose_rhs^)?
    (`plus` $accumulator^ `:` type($accumulator))? attr-dict `from` type($lhs) `,`
    qualified(type($rhs)) `->` qualified(type($result))
  }];
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    /// The size of the summed dimension.
    int64_t getDepth();
  }];
}

def Tile_MmaOp : Tile_Op<"mma", [MemoryEffects<[MemRead]>, AttrSizedOperandSegments,
                                 AllTypesMatch<["accumulator", "result"]>]> {
  let summary = "`ldmatrix` and `mma.sync`: lhs x rhs + accumulator; for f32, three TF32 MMAs";
  let description = [{
    It sums over `depth`. The left operand is a register tile or a stage. Of a stage it takes the
    columns from `lhs_column` or `rhs_column` on, a whole number of panels. A right operand of 16
    bits may have the rows of several stages, from `rhs_stage` on.

    If those two are tiles, the left stage is transposed: a row of the result is made from the one
    column of it that `lhs_column` names. Each warp's rows must name consecutive columns from a
    multiple of 16 on, and one `rhs_column`. 8-bit operands are as in `tile.matmul`.
  }];
  let arguments = (ins Tile_RegType:$accumulator,
                       AnyTypeOf<[Tile_RegType, Tile_BufferType]>:$lhs, Optional<I32>:$lhs_stage,
                       Optional<AnyTypeOf<[I32, Tile_RegType]>>:$lhs_column, Tile_BufferType:$rhs,
                       I32:$rhs_stage, AnyTypeOf<[I32, Tile_RegType]>:$rhs_column,
                       UnitAttr:$transpose_rhs, I64Attr:$depth);
  let results = (outs Tile_RegType:$result);
  let assemblyFormat = [{
    $lhs (`[` $lhs_stage^ `]`)? (`at` $lhs_column^ `:` type($lhs_column))? `,` $rhs
    `[` $rhs_stage `]` `at` $rhs_column `:` type($rhs_column) (`transposed` $transpose_rhs^)?
    `depth` $depth `plus` $accumulator attr-dict `from` type($lhs) `,` qualified(type($rhs)) `->`
    qualified(type($result))
  }];
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    bool transposesLhs() { return ::llvm::isa<RegType>(getRhsColumn().getType()); }
  }];
}

def Tile_WaitOp : Tile_Op<"wait", [Orders, TypesMatchWith<"the result is the pending tile",
    "pending", "result", "::llvm::cast<PendingType>($_self).getTile()">]> {
  let summary = "`wgmma.wait_group` until an MMA has ended; gives its accumulator";
  let description = [{
    The instruction leaves the `later` most recent MMAs in flight. Schedules leave that at 0, which
    is always safe, and `tile-count-waits` raises it.
  }];
  let arguments = (ins Tile_PendingType:$pending, Later:$later);
  let results = (outs Tile_RegType:$result);
  let assemblyFormat = "$pending (`later` $later^)? attr-dict `:` qualified(type($pending))";
}

def Tile_AwaitMmaOp : Tile_Op<"await_mma", [Orders]> {
  let summary = "Like `tile.wait`, but only to free the stages of a sum that goes on";
  let arguments = (ins Tile_PendingType:$pending, Later:$later);
  let assemblyFormat = "$pending (`later` $later^)? attr-dict `:` qualified(type($pending))";
}

//===-- Register tiles ------------------------------------------------------------------------===//

def Tile_IotaOp : Tile_Op<"iota", [Pure]> {
  let summary = "Indices of rows or columns";
  let description = [{
    A column's index is `thread_column + column_step`. The first is the same for all of a thread's
    columns and the second is known at compile time, which lets arithmetic on it fold.
  }];
  let arguments = (ins Tile_Index:$index);
  let results = (outs Tile_RegType:$result);
  let assemblyFormat = "$index attr-dict `:` qualified(type($result))";
  let hasVerifier = 1;
}

def Tile_MapOp : Tile_Op<"map", [SingleBlock, RecursiveMemoryEffects, RecursivelySpeculatable]> {
  let summary = "Straight-line scalar code on each element";
  let description = [{
    The body may use the role's scalars. A thread computes each distinct value once, so whatever
    follows only the row or only the column is not repeated for each element.
  }];
  let arguments = (ins Variadic<Tile_RegType>:$inputs);
  let results = (outs Variadic<Tile_RegType>:$outputs);
  let regions = (region SizedRegion<1>:$code);
  let assemblyFormat = "$inputs attr-dict `:` functional-type($inputs, $outputs) $code";
  let hasRegionVerifier = 1;
  let extraClassDeclaration = [{
    /// The shape and layout to which all inputs and outputs broadcast.
    RegType getDomain();
  }];
}

def Tile_YieldOp : Tile_Op<"yield", [Pure, Terminator, HasParent<"MapOp">]> {
  let summary = "A map's results for one element";
  let arguments = (ins Variadic<AnyType>:$values);
  let assemblyFormat = "attr-dict ($values^ `:` type($values))?";
}

def Tile_ReduceRowsOp : Tile_Op<"reduce_rows", [Pure]> {
  let summary = "Combines each row of an `mma` tile: `or` for i32, `max` for both, others for f32";
  let description = [{
    A result of 4 columns stays within each thread. One of 1 column adds two `shfl.sync`.
    `max` and `min` ignore NaN.
  }];
  let arguments = (ins Tile_Combiner:$combiner, Tile_RegType:$tile);
  let results = (outs Tile_RegType:$result);
  let assemblyFormat = "$combiner $tile attr-dict `:` functional-type($tile, $result)";
  let hasVerifier = 1;
}

def Tile_SpreadOp : Tile_Op<"spread", [Pure]> {
  let summary = "Gives each of a thread's columns the value that it has in a tile of 4 columns";
  let arguments = (ins Tile_RegType:$tile);
  let results = (outs Tile_RegType:$result);
  let assemblyFormat = "$tile attr-dict `:` functional-type($tile, $result)";
  let hasVerifier = 1;
}

def Tile_SliceOp : Tile_Op<"slice", [Pure]> {
  let summary = "Some of a tile's columns, which stay in their registers";
  let arguments = (ins Tile_RegType:$tile, I64Attr:$first);
  let results = (outs Tile_RegType:$result);
  let assemblyFormat = "$tile `from` $first attr-dict `:` functional-type($tile, $result)";
  let hasVerifier = 1;
}

def Tile_JoinOp : Tile_Op<"join", [Pure]> {
  let summary = "Puts tiles side by side";
  let arguments = (ins Variadic<Tile_RegType>:$tiles);
  let results = (outs Tile_RegType:$result);
  let assemblyFormat = "$tiles attr-dict `:` functional-type($tiles, $result)";
  let hasVerifier = 1;
}

def Tile_PinOp : Tile_Op<"pin", [Orders]> {
  let summary = "Has a tile computed by this point, where LLVM would sink its code past a branch";
  let arguments = (ins Tile_RegType:$tile);
  let assemblyFormat = "$tile attr-dict `:` qualified(type($tile))";
}

def Tile_ReduceOp : Tile_Op<"reduce", [Pure, TypesMatchWith<"the result is an element", "tile",
    "result", "::llvm::cast<RegType>($_self).getElement()">]> {
  let summary = "Combines integers, or adds f32, by `vote.sync`, `redux.sync` or `shfl.sync`";
  let description = [{
    Each warp combines only its own elements. In a group of several warps the result may therefore
    only choose between two ways of computing the same thing.
  }];
  let arguments = (ins Tile_Combiner:$combiner, Tile_RegType:$tile);
  let results = (outs AnyTypeOf<[I1, I32, I64, F32]>:$result);
  let assemblyFormat = "$combiner $tile attr-dict `:` qualified(type($tile))";
  let hasVerifier = 1;
}

def Tile_PrefixSumOp : Tile_Op<"prefix_sum", [Pure, AllTypesMatch<["tile", "result"]>]> {
  let summary = "Gives each lane the sum of the i32 of its warp's earlier lanes, by `shfl.sync`";
  let arguments = (ins Tile_RegType:$tile);
  let results = (outs Tile_RegType:$result);
  let assemblyFormat = "$tile attr-dict `:` qualified(type($tile))";
  let hasVerifier = 1;
}

//===-- Scalars in memory: for each element in a map, otherwise once for the group ------------===//

def Tile_LoadOp : Tile_Op<"load", [AllTypesMatch<["otherwise", "result"]>,
                                   DeclareOpInterfaceMethods<MemoryEffectsOpInterface>]> {
  let summary = "Predicated `ld.global`; `.nc` if no kernel of this call writes the address";
  let arguments = (ins I64:$address, I1:$condition, Tile_Scalar:$otherwise, UnitAttr:$constant);
  let results = (outs Tile_Scalar:$result);
  let assemblyFormat = [{
    (`constant` $constant^)? $address `if` $condition `else` $otherwise attr-dict `:` type($result)
  }];
}

def Tile_StoreOp : Tile_Op<"store", [MemoryEffects<[MemWrite]>]> {
  let summary = "Predicated `st.global`";
  let arguments = (ins Tile_Scalar:$value, I64:$address, I1:$condition);
  let assemblyFormat = "$value `to` $address `if` $condition attr-dict `:` type($value)";
}

def Tile_AtomicOp : Tile_Op<"atomic", [MemoryEffects<[MemWrite]>]> {
  let summary = "Predicated `red.global` of signed integers, whose result no order changes";
  let arguments = (ins Tile_Combiner:$combiner, AnyTypeOf<[I32, I64]>:$value, I64:$address,
                       I1:$condition);
  let assemblyFormat = "$combiner $value `to` $address `if` $condition attr-dict `:` type($value)";
}

def Tile_TakeTicketOp : Tile_Op<"take_ticket", [Orders]> {
  let summary = "`atom.global.add` of 1 by a group of one warp; gives the old value";
  let arguments = (ins I64:$address);
  let results = (outs I32:$result);
  let assemblyFormat = "$address attr-dict";
  let hasVerifier = 1;
}

def Tile_CompareAndSwapOp : Tile_Op<"compare_and_swap", [Orders]> {
  let summary = "Predicated `atom.global.cas`, in a map; gives the old value, or else `expected`";
  let arguments = (ins I64:$address, I64:$expected, I64:$desired, I1:$condition);
  let results = (outs I64:$result);
  let assemblyFormat = "$address `from` $expected `to` $desired `if` $condition attr-dict";
}

def Tile_IncrementOp : Tile_Op<"increment", [Orders]> {
  let summary = "Predicated `atom.acq_rel.gpu.add` of 1, in a map; gives the old value, or else 0";
  let arguments = (ins I64:$address, I1:$condition);
  let results = (outs I64:$result);
  let assemblyFormat = "$address `if` $condition attr-dict";
}

def Tile_ReadOp : Tile_Op<"read", [MemoryEffects<[MemRead]>]> {
  let summary = "`ld.shared`";
  let arguments = (ins Tile_WordsType:$words, I32:$index);
  let results = (outs I32:$result);
  let assemblyFormat = "$words `[` $index `]` attr-dict `:` qualified(type($words))";
}

def Tile_WriteOp : Tile_Op<"write", [MemoryEffects<[MemWrite]>]> {
  let summary = "`st.shared`";
  let arguments = (ins I32:$value, Tile_WordsType:$words, I32:$index);
  let assemblyFormat = "$value `to` $words `[` $index `]` attr-dict `:` qualified(type($words))";
}

def Tile_AddToWordOp : Tile_Op<"add_to_word", [Orders]> {
  let summary = "`atom.shared.add`; gives the old value";
  let arguments = (ins I32:$value, Tile_WordsType:$words, I32:$index);
  let results = (outs I32:$result);
  let assemblyFormat = "$value `to` $words `[` $index `]` attr-dict `:` qualified(type($words))";
}

def Tile_SetBitsOp : Tile_Op<"set_bits", [Orders]> {
  let summary = "`red.shared.or`";
  let arguments = (ins I32:$value, Tile_WordsType:$words, I32:$index);
  let assemblyFormat = "$value `in` $words `[` $index `]` attr-dict `:` qualified(type($words))";
}

#endif
