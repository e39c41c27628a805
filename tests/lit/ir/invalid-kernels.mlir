// RUN: bide-opt %s --split-input-file --verify-diagnostics

func.func @space() {
  // expected-error @below {{needs 2 expressions, but has 1}}
  bide.kernel [8]() attributes {ties = array<i64: -1>} : () -> tensor<8xf32> {
  ^bb0(%out: !bide.buffer<f32, 8>):
  }
  return
}
// -----
func.func @block_arguments() {
  // expected-error @below {{needs block arguments}}
  bide.kernel [2, 4]() attributes {ties = array<i64: -1>} : () -> tensor<8xf32> {
  ^bb0(%out: !bide.buffer<f32, 9>):
  }
  return
}
// -----
func.func @tie_count() {
  // expected-error @below {{needs one tie, and one destination or none, for each output}}
  bide.kernel [2, 4]() attributes {ties = array<i64>} : () -> tensor<8xf32> {
  ^bb0(%out: !bide.buffer<f32, 8>):
  }
  return
}
// -----
func.func @destination_count() {
  // expected-error @below {{needs one tie, and one destination or none, for each output}}
  bide.kernel [2, 4]() attributes {ties = array<i64: -1>, destinations = array<i64: 0, 1>} : () -> tensor<8xf32> {
  ^bb0(%out: !bide.buffer<f32, 8>):
  }
  return
}
// -----
func.func @tie() {
  // expected-error @below {{ties an output to 0, which is not an input of its type}}
  bide.kernel [2, 4]() attributes {ties = array<i64: 0>} : () -> tensor<8xf32> {
  ^bb0(%out: !bide.buffer<f32, 8>):
  }
  return
}
// -----
func.func @load_outside(%x: !bide.buffer<f32, 8>) {
  // expected-error @below {{expects parent op 'bide.kernel'}}
  bide.load %x[0] : <f32, 8> -> f32
  return
}
// -----
func.func @load_elements() {
  bide.kernel [2, 4]() attributes {ties = array<i64: -1>} : () -> tensor<8xf32> {
  ^bb0(%out: !bide.buffer<f32, 8>):
    // expected-error @below {{has elements of 'f64'}}
    bide.load %out[d1] : <f32, 8> -> f64
  }
  return
}
// -----
func.func @load_address() {
  bide.kernel [2, 4]() attributes {ties = array<i64: -1>} : () -> tensor<8xf32> {
  ^bb0(%out: !bide.buffer<f32, 8>):
    // expected-error @below {{uses d2, but has only 2 dimensions}}
    bide.load %out[d2] : <f32, 8> -> f32
  }
  return
}
// -----
func.func @store_elements() {
  bide.kernel [2, 4]() attributes {ties = array<i64: -1>} : () -> tensor<8xf32> {
  ^bb0(%out: !bide.buffer<f32, 8>):
    %one = arith.constant 1.0 : f64
    // expected-error @below {{has elements of 'f64'}}
    bide.store %one, %out[d1] : f64, <f32, 8>
  }
  return
}
// -----
func.func @store_address() {
  bide.kernel [2, 4]() attributes {ties = array<i64: -1>} : () -> tensor<8xf32> {
  ^bb0(%out: !bide.buffer<f32, 8>):
    %one = arith.constant 1.0 : f32
    // expected-error @below {{needs 1 expressions, but has 2}}
    bide.store %one, %out[d0, d1] : f32, <f32, 8>
  }
  return
}
// -----
func.func @store_per_row() {
  bide.kernel [2, 4]() attributes {ties = array<i64: -1>} : () -> tensor<8xf32> {
  ^bb0(%out: !bide.buffer<f32, 8>):
    %one = arith.constant 1.0 : f32
    // expected-error @below {{is per row, but depends on the column}}
    bide.store %one, %out[d1] {per_row} : f32, <f32, 8>
  }
  return
}
// -----
func.func @in_range() {
  bide.kernel [2, 4]() attributes {ties = array<i64: -1>} : () -> tensor<8xf32> {
  ^bb0(%out: !bide.buffer<f32, 8>):
    // expected-error @below {{needs 2 expressions, but has 1}}
    bide.in_range [d1]
  }
  return
}
// -----
func.func @column_chunk() {
  bide.kernel [2, 4]() attributes {ties = array<i64: -1>} : () -> tensor<8xf32> {
  ^bb0(%out: !bide.buffer<f32, 8>):
    %one = arith.constant 1.0 : f32
    // expected-error @below {{needs a kernel with a chunk size}}
    bide.column_reduce sum %one, %out : f32, <f32, 8>
  }
  return
}
// -----
func.func @column_elements() {
  bide.kernel [2, 4]() attributes {ties = array<i64: -1>, chunk = 1} : () -> tensor<8xf32> {
  ^bb0(%out: !bide.buffer<f32, 8>):
    %one = arith.constant 1.0 : f64
    // expected-error @below {{has elements of 'f64'}}
    bide.column_reduce sum %one, %out : f64, <f32, 8>
  }
  return
}
// -----
!matrix = !bide.view<bf16 [1, 8, 8] strides [0, 8, 1] offset 0>
func.func @contraction(%x: tensor<64xbf16>) {
  bide.kernel [4, 16](%x) attributes {ties = array<i64>} : (tensor<64xbf16>) -> () {
  ^bb0(%in: !bide.buffer<bf16, 64>):
    // expected-error @below {{needs factors whose product fills the kernel's space}}
    %y = bide.contract %in at !matrix, %in at !matrix : (!bide.buffer<bf16, 64>, !bide.buffer<bf16, 64>) -> bf16
  }
  return
}
// -----
func.func @projection(%x: tensor<64xbf16>, %number: bf16) {
  bide.kernel [16, 4](%x, %number) attributes {ties = array<i64: -1>} : (tensor<64xbf16>, bf16) -> tensor<128xbf16> {
  ^bb0(%in: !bide.buffer<bf16, 64>, %value: bf16, %out: !bide.buffer<bf16, 128>):
    // expected-error @below {{needs a factor that fits the kernel's space}}
    bide.project %value by %in at !bide.view<bf16 [1, 8, 8] strides [0, 8, 1] offset 0> into %out
      : bf16, !bide.buffer<bf16, 128>, !bide.buffer<bf16, 64>
  }
  return
}
// -----
func.func @tile() {
  // expected-error @below {{needs two sizes and one contraction for its tile}}
  bide.kernel [2, 4]() attributes {ties = array<i64: -1>, tile = array<i64: 128, 128>} : () -> tensor<8xf32> {
  ^bb0(%out: !bide.buffer<f32, 8>):
  }
  return
}
