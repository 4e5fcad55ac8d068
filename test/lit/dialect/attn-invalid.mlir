// RUN: attnc-opt --split-input-file --verify-diagnostics %s

// expected-error@+1 {{must have rank 1 to 4}}
attn.tensor @t : f32 []

// -----

// expected-error@+1 {{sizes must be names or non-negative integers}}
attn.tensor @t : f32 [-1]

// -----

// expected-error@+1 {{must take}}
attn.mask {
^bb0(%b: i32):
  attn.yield %b : i32
}

// -----

// expected-error@+1 {{must yield}}
attn.sink {
^bb0(%b: i32, %h: i32):
  attn.yield %b : i32
}

// -----

// expected-error@+1 {{output_factor must be positive and finite}}
attn.score attributes {output_factor = -1.0 : f32} {
^bb0(%b: i32, %h: i32, %q: i32, %kv: i32, %s: f32):
  attn.yield %s : f32
}

// -----

attn.tensor @t : f16 [4]
attn.sink {
^bb0(%b: i32, %h: i32):
  %i = arith.constant 0 : i64
  %x = arith.constant 0.0 : f32
  // expected-error@+1 {{names no scalar}}
  %0 = attn.read @t : f32
  attn.yield %x : f32
}

// -----

attn.scalar @s : i32
attn.sink {
^bb0(%b: i32, %h: i32):
  %i = arith.constant 0 : i64
  %x = arith.constant 0.0 : f32
  // expected-error@+1 {{must have the scalar's type}}
  %0 = attn.read @s : f32
  attn.yield %x : f32
}

// -----

attn.sink {
^bb0(%b: i32, %h: i32):
  %i = arith.constant 0 : i64
  %x = arith.constant 0.0 : f32
  // expected-error@+1 {{names no tensor}}
  %0 = attn.size @t[0]
  attn.yield %x : f32
}

// -----

attn.tensor @t : f16 [4]
attn.sink {
^bb0(%b: i32, %h: i32):
  %i = arith.constant 0 : i64
  %x = arith.constant 0.0 : f32
  // expected-error@+1 {{names a dimension that the tensor lacks}}
  %0 = attn.size @t[1]
  attn.yield %x : f32
}

// -----

attn.sink {
^bb0(%b: i32, %h: i32):
  %i = arith.constant 0 : i64
  %x = arith.constant 0.0 : f32
  // expected-error@+1 {{names no tensor}}
  %0 = attn.load @t[%i] : f32
  attn.yield %x : f32
}

// -----

attn.tensor @t : f16 [4]
attn.sink {
^bb0(%b: i32, %h: i32):
  %i = arith.constant 0 : i64
  %x = arith.constant 0.0 : f32
  // expected-error@+1 {{needs 1 indices}}
  %0 = attn.load @t[%i, %i] : f32
  attn.yield %x : f32
}

// -----

attn.tensor @t : f16 [4]
attn.sink {
^bb0(%b: i32, %h: i32):
  %i = arith.constant 0 : i64
  %x = arith.constant 0.0 : f32
  // expected-error@+1 {{must give 'f32'}}
  %0 = attn.load @t[%i] : i32
  attn.yield %x : f32
}
