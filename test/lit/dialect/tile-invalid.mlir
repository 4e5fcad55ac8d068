// RUN: attnc-opt --split-input-file --verify-diagnostics %s

tile.kernel @k {
  tile.role "r" groups 1 warps 4 {
  ^bb0(%i: i32):
    // expected-error@+1 {{positive sizes}}
    %0 = tile.iota row : !tile.reg<0, 1, i32, #tile.mma<4>>
  }
}

// -----

tile.kernel @k {
  tile.role "r" groups 1 warps 4 {
  ^bb0(%i: i32):
    // expected-error@+1 {{1 row, or a multiple of 16 for each warp}}
    %0 = tile.iota row : !tile.reg<24, 1, i32, #tile.mma<4>>
  }
}

// -----

tile.kernel @k {
  tile.role "r" groups 1 warps 4 {
  ^bb0(%i: i32):
    // expected-error@+1 {{1 column, 4, or a multiple of 8}}
    %0 = tile.iota column_step : !tile.reg<1, 12, i32, #tile.mma<4>>
  }
}

// -----

tile.kernel @k {
  tile.role "r" groups 1 warps 4 {
  ^bb0(%i: i32):
    // expected-error@+1 {{1 column, or a multiple of 32 for each warp}}
    %0 = tile.iota column_step : !tile.reg<1, 48, i32, #tile.lanes<4>>
  }
}

// -----

tile.kernel @k {
  // expected-error@+1 {{holds f16, bf16, f32, f8E4M3FN or i8}}
  %a = tile.alloc "a" : !tile.buffer<1, 8, 8, i32>
  tile.role "r" groups 1 warps 4 {
  ^bb0(%i: i32):
    
  }
}

// -----

tile.kernel @k {
  // expected-error@+1 {{stages of 8 to 256 rows}}
  %a = tile.alloc "a" : !tile.buffer<1, 264, 8, f16>
  tile.role "r" groups 1 warps 4 {
  ^bb0(%i: i32):
    
  }
}

// -----

// expected-error@+1 {{arguments must be i32, i64 or tensor maps}}
tile.kernel @k {
^bb0(%x: f32):
  tile.role "r" groups 1 warps 4 {
  ^bb0(%i: i32):
    
  }
}

// -----

tile.kernel @k {
  // expected-error@+1 {{must be inside a role}}
  %0 = tile.block_id
  tile.role "r" groups 1 warps 4 {
  ^bb0(%i: i32):
    
  }
}

// -----

// expected-error@+1 {{must have 1 to 32 warps}}
tile.kernel @k {
  tile.role "r" groups 1 warps 33 {
  ^bb0(%i: i32):
    
  }
}

// -----

tile.kernel @k uses <setmaxnreg> {
  tile.role "a" groups 1 warps 1 registers 24 {
  ^bb0(%i: i32):
  }
  // expected-error@+1 {{shares a warpgroup}}
  tile.role "b" groups 1 warps 1 registers 40 {
  ^bb0(%i: i32):
  }
}

// -----

tile.kernel @k {
  // expected-error@+1 {{multiple of 8 from 24 to 256}}
  tile.role "a" groups 1 warps 4 registers 30 {
  ^bb0(%i: i32):
  }
}

// -----

tile.kernel @k {
  // expected-error@+1 {{must take the group's index}}
  tile.role "a" groups 1 warps 1 {
    %0 = tile.block_id
  }
}

// -----

tile.kernel @k {
  tile.role "r" groups 1 warps 2 {
  ^bb0(%i: i32):
    // expected-error@+1 {{laid out for 1 warps, in a group of 2}}
    %rows = tile.iota row : !tile.reg<32, 1, i32, #tile.mma<1>>
  }
}

// -----

// expected-error@+1 {{at least one warp}}
!tile = !tile.reg<16, 1, i32, #tile.mma<0>>

// -----

tile.kernel @k {
^bb0(%m: !tile.tensor_map):
  %a = tile.alloc "a" : !tile.buffer<1, 8, 8, f16>
  %b = tile.alloc "b" : !tile.barriers<1, arrivals 1>
  tile.role "r" groups 1 warps 4 {
  ^bb0(%i: i32):
    // expected-error@+1 {{group of one warp}}
    tile.copy %m[%i, %i, %i] to %a[%i] signals %b[%i] : !tile.buffer<1, 8, 8, f16>, !tile.barriers<1, arrivals 1>
  }
}

// -----

tile.kernel @k {
^bb0(%p: i64):
  tile.role "r" groups 1 warps 4 {
  ^bb0(%i: i32):
    // expected-error@+1 {{group of one warp}}
    %0 = tile.take_ticket %p
  }
}

// -----

tile.kernel @k {
  %a = tile.alloc "a" : !tile.buffer<1, 64, 32, f16>
  tile.role "r" groups 1 warps 4 {
  ^bb0(%i: i32):
    // expected-error@+1 {{must move a whole stage}}
    %0 = tile.load_operand %a[%i] : !tile.buffer<1, 64, 32, f16> -> !tile.reg<64, 16, f16, #tile.mma<4>>
  }
}

// -----

tile.kernel @k {
  %a = tile.alloc "a" : !tile.buffer<1, 64, 32, f16>
  tile.role "r" groups 1 warps 4 {
  ^bb0(%i: i32):
    // expected-error@+1 {{must transpose a whole stage}}
    %0 = tile.load_operand %a[%i] {transposed} : !tile.buffer<1, 64, 32, f16> -> !tile.reg<64, 32, f16, #tile.mma<4>>
  }
}

// -----

tile.kernel @k {
  tile.role "r" groups 1 warps 4 {
  ^bb0(%i: i32):
    %rows = tile.iota row : !tile.reg<64, 1, i32, #tile.mma<4>>
    // expected-error@+1 {{floats of 16 or 32 bits}}
    %0 = tile.load_rows %rows if %rows : (!tile.reg<64, 1, i32, #tile.mma<4>>, !tile.reg<64, 1, i32, #tile.mma<4>>) -> !tile.reg<64, 8, i32, #tile.mma<4>>
  }
}

// -----

tile.kernel @k {
  tile.role "r" groups 1 warps 4 {
  ^bb0(%i: i32):
    %rows = tile.iota row : !tile.reg<64, 1, i32, #tile.mma<4>>
    // expected-error@+1 {{an i64 address and an i1 for each row}}
    %0 = tile.load_rows %rows if %rows : (!tile.reg<64, 1, i32, #tile.mma<4>>, !tile.reg<64, 1, i32, #tile.mma<4>>) -> !tile.reg<64, 8, f32, #tile.mma<4>>
  }
}

// -----

tile.kernel @k {
  %w = tile.alloc "w" : !tile.words<512>
  tile.role "r" groups 1 warps 4 {
  ^bb0(%i: i32):
    %rows = tile.iota row : !tile.reg<64, 1, i32, #tile.mma<4>>
    // expected-error@+1 {{must store floats of 16 or 32 bits}}
    tile.store_rows 8 of %rows to %rows if %rows through %w : !tile.reg<64, 1, i32, #tile.mma<4>>, !tile.reg<64, 1, i32, #tile.mma<4>>, !tile.reg<64, 1, i32, #tile.mma<4>>, !tile.words<512>
  }
}

// -----

tile.kernel @k {
  %w = tile.alloc "w" : !tile.words<8>
  tile.role "r" groups 1 warps 4 {
  ^bb0(%i: i32):
    %x = tile.map : () -> !tile.reg<64, 8, f16, #tile.mma<4>> {
      %c = arith.constant 0.0 : f16
      tile.yield %c : f16
    }
    // expected-error@+1 {{256 or 512 bytes of staging}}
    tile.store_rows 8 of %x to %x if %x through %w : !tile.reg<64, 8, f16, #tile.mma<4>>, !tile.reg<64, 8, f16, #tile.mma<4>>, !tile.reg<64, 8, f16, #tile.mma<4>>, !tile.words<8>
  }
}

// -----

tile.kernel @k {
  %a = tile.alloc "a" : !tile.buffer<1, 64, 64, f16>
  tile.role "r" groups 1 warps 4 {
  ^bb0(%i: i32):
    // expected-error@+1 {{needs a stage for a left operand}}
    %0 = tile.matmul %a, %a[%i] transposed from !tile.buffer<1, 64, 64, f16>, !tile.buffer<1, 64, 64, f16> -> !tile.pending<!tile.reg<64, 64, f32, #tile.mma<4>>>
  }
}

// -----

tile.kernel @k {
  %a = tile.alloc "a" : !tile.buffer<1, 64, 64, f16>
  tile.role "r" groups 1 warps 4 {
  ^bb0(%i: i32):
    // expected-error@+1 {{shapes or elements do not match}}
    %0 = tile.matmul %a[%i], %a[%i] transposed from !tile.buffer<1, 64, 64, f16>, !tile.buffer<1, 64, 64, f16> -> !tile.pending<!tile.reg<64, 32, f32, #tile.mma<4>>>
  }
}

// -----

tile.kernel @k {
  %a = tile.alloc "a" : !tile.buffer<1, 64, 24, f16>
  tile.role "r" groups 1 warps 4 {
  ^bb0(%i: i32):
    // expected-error@+1 {{depth that is a multiple of 16}}
    %0 = tile.matmul %a[%i], %a[%i] transposed from !tile.buffer<1, 64, 24, f16>, !tile.buffer<1, 64, 24, f16> -> !tile.pending<!tile.reg<64, 64, f32, #tile.mma<4>>>
  }
}

// -----

tile.kernel @k {
  %a = tile.alloc "a" : !tile.buffer<1, 64, 64, f16>
  tile.role "r" groups 1 warps 4 {
  ^bb0(%i: i32):
    // expected-error@+1 {{accumulates in an mma tile of f32}}
    %0 = tile.matmul %a[%i], %a[%i] transposed from !tile.buffer<1, 64, 64, f16>, !tile.buffer<1, 64, 64, f16> -> !tile.pending<!tile.reg<64, 64, f16, #tile.mma<4>>>
  }
}

// -----

tile.kernel @k {
  tile.role "r" groups 1 warps 4 {
  ^bb0(%i: i32):
    // expected-error@+1 {{a single row or column of i32}}
    %0 = tile.iota row : !tile.reg<64, 8, i32, #tile.mma<4>>
  }
}

// -----

tile.kernel @k {
  tile.role "r" groups 1 warps 4 {
  ^bb0(%i: i32):
    // expected-error@+1 {{needs an input or an output}}
    tile.map : () -> () {
      tile.yield
    }
  }
}

// -----

tile.kernel @k {
  tile.role "r" groups 1 warps 4 {
  ^bb0(%i: i32):
    %rows = tile.iota row : !tile.reg<64, 1, i32, #tile.mma<4>>
    %more = tile.iota row : !tile.reg<128, 1, i32, #tile.mma<4>>
    // expected-error@+1 {{do not broadcast}}
    tile.map %rows, %more : (!tile.reg<64, 1, i32, #tile.mma<4>>, !tile.reg<128, 1, i32, #tile.mma<4>>) -> () {
    ^bb0(%x: i32, %y: i32):
      tile.yield
    }
  }
}

// -----

tile.kernel @k {
  tile.role "r" groups 1 warps 4 {
  ^bb0(%i: i32):
    %rows = tile.iota row : !tile.reg<64, 1, i32, #tile.mma<4>>
    // expected-error@+1 {{outputs of the whole shape}}
    %0 = tile.map %rows : (!tile.reg<64, 1, i32, #tile.mma<4>>) -> !tile.reg<1, 1, i32, #tile.mma<4>> {
    ^bb0(%x: i32):
      tile.yield %x : i32
    }
  }
}

// -----

tile.kernel @k {
  tile.role "r" groups 1 warps 4 {
  ^bb0(%i: i32):
    %rows = tile.iota row : !tile.reg<64, 1, i32, #tile.mma<4>>
    // expected-error@+1 {{must take and yield the tiles' elements}}
    tile.map %rows : (!tile.reg<64, 1, i32, #tile.mma<4>>) -> () {
    ^bb0(%x: f32):
      tile.yield
    }
  }
}

// -----

tile.kernel @k {
  tile.role "r" groups 1 warps 4 {
  ^bb0(%i: i32):
    %rows = tile.iota row : !tile.reg<64, 1, i32, #tile.mma<4>>
    tile.map %rows : (!tile.reg<64, 1, i32, #tile.mma<4>>) -> () {
    ^bb0(%x: i32):
      // expected-error@+1 {{cannot be in a map}}
      tile.sync %x warps 4
      tile.yield
    }
  }
}

// -----

tile.kernel @k {
  tile.role "r" groups 1 warps 4 {
  ^bb0(%i: i32):
    %rows = tile.iota row : !tile.reg<64, 1, i32, #tile.mma<4>>
    // expected-error@+1 {{must reduce an mma tile}}
    %0 = tile.reduce_rows add %rows : (!tile.reg<64, 1, i32, #tile.mma<4>>) -> !tile.reg<64, 1, i32, #tile.mma<4>>
  }
}

// -----

tile.kernel @k {
  tile.role "r" groups 1 warps 4 {
  ^bb0(%i: i32):
    %rows = tile.iota row : !tile.reg<64, 1, i32, #tile.mma<4>>
    // expected-error@+1 {{must widen an mma tile of 4 columns}}
    %0 = tile.spread %rows : (!tile.reg<64, 1, i32, #tile.mma<4>>) -> !tile.reg<64, 8, i32, #tile.mma<4>>
  }
}

// -----

tile.kernel @k {
  %a = tile.alloc "a" : !tile.buffer<1, 64, 64, f16>
  tile.role "r" groups 1 warps 4 {
  ^bb0(%i: i32):
    %0 = tile.matmul %a[%i], %a[%i] transposed from !tile.buffer<1, 64, 64, f16>, !tile.buffer<1, 64, 64, f16> -> !tile.pending<!tile.reg<64, 64, f32, #tile.mma<4>>>
    // expected-error@+1 {{must be a register tile}}
    %1 = tile.reduce_rows add %0 : (!tile.pending<!tile.reg<64, 64, f32, #tile.mma<4>>>) -> !tile.reg<64, 1, f32, #tile.mma<4>>
  }
}

// -----

tile.kernel @k {
  %w = tile.alloc "w" : !tile.words<512>
  tile.role "r" groups 1 warps 4 {
  ^bb0(%i: i32):
    %x = tile.map : () -> !tile.reg<64, 8, f16, #tile.mma<4>> {
      %c = arith.constant 0.0 : f16
      tile.yield %c : f16
    }
    // expected-error@+1 {{a multiple of 8 of the tile's columns}}
    tile.store_rows 16 of %x to %x if %x through %w : !tile.reg<64, 8, f16, #tile.mma<4>>, !tile.reg<64, 8, f16, #tile.mma<4>>, !tile.reg<64, 8, f16, #tile.mma<4>>, !tile.words<512>
  }
}

// -----

tile.kernel @k {
  tile.role "r" groups 1 warps 4 {
  ^bb0(%i: i32):
    %p = arith.constant 0 : i64
    // expected-error@+1 {{needs a whole mma tile of f32}}
    %0 = tile.load_sums %p : !tile.reg<64, 8, f16, #tile.mma<4>>
  }
}

// -----

tile.kernel @k {
  %w = tile.alloc "w" : !tile.words<512>
  tile.role "r" groups 1 warps 4 {
  ^bb0(%i: i32):
    %x = tile.map : () -> !tile.reg<64, 64, f32, #tile.mma<4>> {
      %c = arith.constant 0.0 : f32
      tile.yield %c : f32
    }
    // expected-error@+1 {{needs that much staging for each group}}
    tile.stage_sums %x in %w : !tile.reg<64, 64, f32, #tile.mma<4>>, !tile.words<512>
  }
}

// -----

tile.kernel @k {
  %a = tile.alloc "a" : !tile.buffer<1, 64, 64, f16>
  tile.role "r" groups 1 warps 4 {
  ^bb0(%i: i32):
    // expected-error@+1 {{can take a panel only of a stage whose rows are summed over}}
    %0 = tile.matmul %a[%i], %a[%i] panel %i transposed from !tile.buffer<1, 64, 64, f16>, !tile.buffer<1, 64, 64, f16> -> !tile.pending<!tile.reg<64, 64, f32, #tile.mma<4>>>
  }
}

// -----

tile.kernel @k {
  %a = tile.alloc "a" : !tile.buffer<1, 32, 64, bf16>
  tile.role "r" groups 1 warps 1 {
  ^bb0(%i: i32):
    %x = tile.iota row : !tile.reg<16, 1, i32, #tile.mma<1>>
    %sums = builtin.unrealized_conversion_cast %x : !tile.reg<16, 1, i32, #tile.mma<1>> to !tile.reg<16, 64, f32, #tile.mma<1>>
    // expected-error@+1 {{shapes or elements do not match}}
    %y = tile.mma %a[%i] at %i : i32, %a[%i] at %i : i32 depth 32 plus %sums from !tile.buffer<1, 32, 64, bf16>, !tile.buffer<1, 32, 64, bf16> -> !tile.reg<16, 64, f32, #tile.mma<1>>
  }
}

// -----

tile.kernel @k {
^bb0(%map: !tile.tensor_map):
  %a = tile.alloc "a" : !tile.buffer<1, 32, 64, bf16>
  %full = tile.alloc "full" : !tile.barriers<1, arrivals 1>
  tile.role "r" groups 1 warps 1 {
  ^bb0(%i: i32):
    %p = builtin.unrealized_conversion_cast %i : i32 to !tile.reg<1, 32, i64, #tile.lanes<1>>
    // expected-error@+1 {{from i32 coordinates in each lane}}
    tile.copy_runs %map[%p, %i, %p] from %i by %i to %a[%i] signals %full[%i] : !tile.reg<1, 32, i64, #tile.lanes<1>>, !tile.reg<1, 32, i64, #tile.lanes<1>>, !tile.buffer<1, 32, 64, bf16>, !tile.barriers<1, arrivals 1>
  }
}

// -----

tile.kernel @k {
  %a = tile.alloc "a" : !tile.buffer<1, 48, 64, bf16>
  tile.role "r" groups 1 warps 1 {
  ^bb0(%i: i32):
    %p = builtin.unrealized_conversion_cast %i : i32 to !tile.reg<1, 32, i64, #tile.lanes<1>>
    // expected-error@+1 {{needs one row of 64 i64 addresses across lanes}}
    tile.gather_rows %i from %p to %a[%i] with !tile.reg<1, 32, i64, #tile.lanes<1>>, !tile.buffer<1, 48, 64, bf16>
  }
}

// -----

tile.kernel @k {
  %a = tile.alloc "a" : !tile.buffer<1, 32, 64, bf16>
  tile.role "r" groups 1 warps 1 {
  ^bb0(%i: i32):
    %p = builtin.unrealized_conversion_cast %i : i32 to !tile.reg<1, 32, i64, #tile.lanes<1>>
    // expected-error@+1 {{can scale only what it widens, by an f32 for each address}}
    tile.gather_rows widens f8E5M2 %i from %p times %p : !tile.reg<1, 32, i64, #tile.lanes<1>> to %a[%i] with !tile.reg<1, 32, i64, #tile.lanes<1>>, !tile.buffer<1, 32, 64, bf16>
  }
}

// -----

tile.kernel @k {
  %a = tile.alloc "a" : !tile.buffer<1, 32, 64, bf16>
  tile.role "r" groups 1 warps 1 {
  ^bb0(%i: i32):
    %p = builtin.unrealized_conversion_cast %i : i32 to !tile.reg<1, 32, i64, #tile.lanes<1>>
    // expected-error@+1 {{must widen rows that hold their scales}}
    tile.gather_rows %i from %p to %a[%i] {scaled_columns = 576} with !tile.reg<1, 32, i64, #tile.lanes<1>>, !tile.buffer<1, 32, 64, bf16>
  }
}

// -----

tile.kernel @k uses <wgmma> {
  %a = tile.alloc "a" : !tile.buffer<1, 32, 64, bf16>
  %full = tile.alloc "full" : !tile.barriers<1, arrivals 1>
  tile.role "r" groups 1 warps 1 {
  ^bb0(%i: i32):
    %p = builtin.unrealized_conversion_cast %i : i32 to !tile.reg<1, 32, i64, #tile.lanes<1>>
    // expected-error@+1 {{needs instructions that the kernel does not list: tma}}
    tile.gather_rows %i from %p to %a[%i] signals %full[%i] : !tile.barriers<1, arrivals 1> with !tile.reg<1, 32, i64, #tile.lanes<1>>, !tile.buffer<1, 32, 64, bf16>
  }
}

// -----

tile.kernel @k {
  tile.role "r" groups 1 warps 1 {
  ^bb0(%i: i32):
    %x = tile.iota thread_column : !tile.reg<1, 64, i32, #tile.lanes<1>>
    // expected-error@+1 {{needs one i32 for each thread}}
    %y = tile.prefix_sum %x : !tile.reg<1, 64, i32, #tile.lanes<1>>
  }
}

// -----

tile.kernel @k {
  %a = tile.alloc "a" : !tile.buffer<1, 64, 64, i8>
  tile.role "r" groups 1 warps 4 {
  ^bb0(%i: i32):
    // expected-error@+1 {{must sum along the rows of 8-bit operands}}
    %0 = tile.matmul %a[%i], %a[%i] from !tile.buffer<1, 64, 64, i8>, !tile.buffer<1, 64, 64, i8> -> !tile.pending<!tile.reg<64, 64, i32, #tile.mma<4>>>
  }
}

// -----

tile.kernel @k {
  %a = tile.alloc "a" : !tile.buffer<1, 64, 64, i8>
  tile.role "r" groups 1 warps 4 {
  ^bb0(%i: i32):
    // expected-error@+1 {{or of i32 for i8}}
    %0 = tile.matmul %a[%i], %a[%i] transposed from !tile.buffer<1, 64, 64, i8>, !tile.buffer<1, 64, 64, i8> -> !tile.pending<!tile.reg<64, 64, f32, #tile.mma<4>>>
  }
}

// -----

tile.kernel @k {
  %a = tile.alloc "a" : !tile.buffer<1, 64, 48, i8>
  tile.role "r" groups 1 warps 4 {
  ^bb0(%i: i32):
    // expected-error@+1 {{a depth that is a multiple of 32}}
    %0 = tile.matmul %a[%i], %a[%i] transposed from !tile.buffer<1, 64, 48, i8>, !tile.buffer<1, 64, 48, i8> -> !tile.pending<!tile.reg<64, 64, i32, #tile.mma<4>>>
  }
}

// -----

// expected-error@+1 {{does not list: clusters}}
tile.kernel @k uses <tma> attributes {cluster_size = 2} {
  tile.role "r" groups 1 warps 1 {
  ^bb0(%i: i32):
  }
}

// -----

// expected-error@+1 {{clusters of 1 to 8 blocks}}
tile.kernel @k uses <clusters> attributes {cluster_size = 16} {
  tile.role "r" groups 1 warps 1 {
  ^bb0(%i: i32):
  }
}

// -----

tile.kernel @k {
  // expected-error@+1 {{does not list: setmaxnreg}}
  tile.role "r" groups 1 warps 4 registers 24 {
  ^bb0(%i: i32):
  }
}

// -----

tile.kernel @k attributes {awaits_caller} {
^bb0(%address: i64):
  tile.role "r" groups 1 warps 1 attributes {guesses} {
  ^bb0(%i: i32):
    // expected-error@+1 {{cannot be in a role that guesses}}
    %0 = tile.take_ticket %address
  }
}

// -----

!bytes = !tile.buffer<1, 64, 16, f8E4M3FN>
!halves = !tile.buffer<1, 128, 16, f16>

tile.kernel @k {
  %from = tile.alloc "8-bit K" : !bytes
  %to = tile.alloc "K" : !halves
  tile.role "r" groups 1 warps 4 {
  ^bb0(%i: i32):
    // expected-error@+1 {{to a stage of the same shape}}
    tile.widen %from[%i] to %to[%i] from !bytes, !halves
  }
}

// -----

tile.kernel @k {
  tile.role "r" groups 1 warps 4 {
  ^bb0(%i: i32):
    %steps = tile.iota column_step : !tile.reg<1, 32, i32, #tile.mma<4>>
    // expected-error@+1 {{must take whole groups of 8 columns from}}
    %0 = tile.slice %steps from 24 : (!tile.reg<1, 32, i32, #tile.mma<4>>) -> !tile.reg<1, 16, i32, #tile.mma<4>>
  }
}

// -----

tile.kernel @k {
  tile.role "r" groups 1 warps 4 {
  ^bb0(%i: i32):
    %steps = tile.iota column_step : !tile.reg<1, 8, i32, #tile.mma<4>>
    // expected-error@+1 {{must have as many columns as its operands}}
    %0 = tile.join %steps, %steps : (!tile.reg<1, 8, i32, #tile.mma<4>>, !tile.reg<1, 8, i32, #tile.mma<4>>) -> !tile.reg<1, 24, i32, #tile.mma<4>>
  }
}
