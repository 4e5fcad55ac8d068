// RUN: attnc-opt --split-input-file --attn-narrow-ints --canonicalize %s | FileCheck %s

// A difference of positions fits 32 bits, and a key's position is never negative.
// CHECK-LABEL: attn.mask
// CHECK-NOT: i64
// CHECK: %[[D:.*]] = arith.subi %arg2, %arg3 : i32
// CHECK-NEXT: %[[NEAR:.*]] = arith.cmpi slt, %[[D]], %c9_i32 : i32
// CHECK-NEXT: attn.yield %[[NEAR]]
attn.mask {
^bb0(%b: i32, %h: i32, %q: i32, %kv: i32):
  %zero = arith.constant 0 : i64
  %nine = arith.constant 9 : i64
  %0 = arith.extsi %q : i32 to i64
  %1 = arith.extsi %kv : i32 to i64
  %2 = arith.subi %0, %1 : i64
  %3 = arith.cmpi slt, %2, %nine : i64
  %4 = arith.cmpi sge, %1, %zero : i64
  %5 = arith.andi %3, %4 : i1
  attn.yield %5 : i1
}

// -----

// A position plus any i32 does not fit; nor does what fits only as unsigned; nor a long shift.
// CHECK-LABEL: attn.summary
// CHECK: arith.addi {{.*}} : i64
// CHECK: arith.minsi {{.*}} : i64
// CHECK: arith.shrsi {{.*}} : i64
attn.scalar @window : i32
attn.summary kv {
^bb0(%b: i32, %h: i32, %q: i32, %kv: i32):
  %forty = arith.constant 40 : i64
  %window = attn.read @window : i32
  %signed = arith.extsi %window : i32 to i64
  %unsigned = arith.extui %window : i32 to i64
  %0 = arith.extsi %kv : i32 to i64
  %1 = arith.addi %0, %signed : i64
  %2 = arith.minsi %0, %unsigned : i64
  %3 = arith.shrsi %signed, %forty : i64
  attn.yield %1, %2, %3 : i64, i64, i64
}
