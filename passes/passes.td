// The passes from a trace to fused kernels, in the order in which they run.
#ifndef BIDE_PASSES_TD
#define BIDE_PASSES_TD

include "mlir/Pass/PassBase.td"

class GraphPass<string flag> : Pass<flag, "::mlir::func::FuncOp"> {
  let dependentDialects = ["::bide::BideDialect"];
}

defvar tensorCoreOptions = [
  Option<"smCount", "gpu-processors", "int64_t", "132", "the GPU's multiprocessors">,
  Option<"architecture", "architecture", "int", "90", "the GPU's compute capability">,
  Option<"always", "always", "bool", "false", "generate all that can be, whatever it costs">,
];

def Functionalize : GraphPass<"bide-functionalize"> {
  let summary = "Turns buffers into values, so that no op changes anything";
  let description = [{
    Each buffer becomes a flat tensor that is replaced at every write, so aliases need no tracking:
      run "add_"(view(b), x)  ->  b1 = insert(aten "add_"(extract(b), x), b)
    A result that was an argument remembers it as its destination.
  }];
}

def Decompose : GraphPass<"bide-decompose"> {
  let summary = "Replaces ATen ops by primitives, or by calls of their eager kernels";
  let description = [{
    The rules are in `passes/decompose`. An op with no rule, or whose rule declines, becomes a call.
    Complex numbers become pairs of real ones, and a view of another dtype than its buffer's becomes ops on bits.
    Convolutions take channels last if few of their tensors can be seen from outside the graph. On a GPU, small
    depthwise ones in that layout are generated, as are products of a few rows and attention for one query. Large
    matmuls are padded to aligned sizes.
  }];
  let options = [
    Option<"cuda", "cuda", "bool", "false", "follow eager's CUDA arithmetic">,
    Option<"simulated", "simulated", "bool", "false", "lay out the operands of libraries as for CUDA">,
    Option<"residentThreads", "resident-threads", "int64_t", "270336", "threads that the GPU holds at once">,
  ];
}

def ResolveViews : GraphPass<"bide-resolve-views"> {
  let summary = "Replaces extracts and inserts by index maps";
  let description = [{
    extract(insert(x, b))      ->  x, or a reindex of it
    insert of a whole buffer   ->  pack
    insert of a large box      ->  pack(overlay), which fuses with what follows
    any other insert           ->  scatter, which later runs in place

    A part of an argument is always scattered, unless a later write replaces it, so that only eager's bytes are stored.
  }];
}

def Simplify : GraphPass<"bide-simplify"> {
  let summary = "Folds constants and index maps, shares equal values and drops dead ones";
  let description = [{ No rewrite changes a bit of any result: `x * 0`, `x + 0.0` and narrowing casts stay. }];
}

def FuseAttention : GraphPass<"bide-fuse-attention"> {
  let summary = "Computes a product of few terms again in each kernel that needs it, so that it is never stored";
  let description = [{
    The product has 16-bit factors and at most 128 terms. What is computed from it element by element may end in
    reductions along its rows, and in products that are at most 128 wide. Each such end becomes a kernel that sweeps over
    the scores: two for attention, and three more for its backward pass. Any other end is stored. Only on a GPU, for
    constant sizes, and where the cost model expects no loss of time, or a small one for scores of 256 MiB or more.
  }];
  let options = tensorCoreOptions;
}

def ShapeReductions : GraphPass<"bide-shape-reductions"> {
  let summary = "Rewrites each reduction as one over the rows or the columns of a matrix";
  let description = [{
    The choice follows the layout of the data in memory. Tiny reductions are unrolled, and those with too little
    parallelism are split in two steps. The order of a sum depends on sizes and target alone.
  }];
  let options = [Option<"smCount", "gpu-processors", "int64_t", "0", "the GPU's multiprocessors; 0 for a CPU">];
}

def Materialize : GraphPass<"bide-materialize"> {
  let summary = "Chooses the values that are stored; all others are recomputed where they are used";
  let description = [{
    Afterwards the users of a stored value read it from its pack, and each pack, scatter and partial reduction is
    a recipe over memory. A value is stored if recomputing it would move more bytes, repeat much work, or
    hold many large results of calls.
  }];
}

def FormKernels : GraphPass<"bide-form-kernels"> {
  let summary = "Makes a kernel of each pack, scatter and partial reduction";
}

def Fuse : GraphPass<"bide-fuse"> {
  let summary = "Merges kernels that pass values on or share inputs, most bytes saved first";
  let description = [{
    A value that only its own kernel reads is never stored. On a GPU, work is not moved far ahead of the op that
    brings its arguments, which would keep the steps between from being launched early. With `explain`, each refusal is a remark.
  }];
  let options = [
    Option<"gpu", "gpu", "bool", "false", "respect the limits of a GPU's registers">,
    Option<"explain", "explain", "bool", "false", "say why kernels stay apart">,
  ];
}

def SplitTemporaries : GraphPass<"bide-split-temporaries"> {
  let summary = "Runs the steps round a large temporary on one part of its rows at a time";
  let description = [{
    The steps are the kernels and matmuls that make or read it, such as a projection, its loss and their gradients:
      y = mm(x, w); g = kernel(y); dw = mm(g', x)  ->  for each part: y = mm(x[part], w); g = kernel(y); dw += mm(g', x[part])
    A product over the rows is summed in float32. Nothing is computed twice, so it declines if a part needs all rows,
    as it does if sizes are symbolic, or if the graph's peak memory would hardly fall. On a CPU, one of the kernels must
    reduce the temporary's rows.
  }];
  let options = [
    Option<"partBytes", "part-bytes", "int64_t", "120000000", "the least of a temporary that a part has">,
    Option<"partRows", "part-rows", "int64_t", "4000", "the fewest rows that a part of a matmul has">,
    Option<"gpu", "gpu", "bool", "false", "memory is scarce, and matmuls of 16-bit floats can add to a float32 result">,
  ];
}

def LowerPeak : GraphPass<"bide-lower-peak"> {
  let summary = "Lowers the most memory that is held at once, and changes no bit of any result";
  let description = [{
    A kernel whose result would wait across the peak moves to its first reader, and one at the peak overwrites a
    temporary that it reads last. While the peak is above `limit`, values are dropped and computed again from others
    that are kept anyway, those that move the fewest bytes for each one saved first.
  }];
  let options = [
    Option<"limit", "limit", "int64_t", "INT64_MAX", "the bytes above which memory counts for more than time">,
    Option<"largeBytes", "large-bytes", "int64_t", "16777216", "the least that is worth overwriting">,
  ];
}

def FuseMatmuls : GraphPass<"bide-fuse-matmuls"> {
  let summary = "Makes one kernel of a matmul and the kernel that reads its result, where that beats the library";
  let description = [{
    That kernel must read each element at its own position. It may sum columns, and reduce rows that fit in a tile. Only on
    a GPU, for constant sizes and rows that start on 16 bytes, in bfloat16, float16 and, if the user allows it, TF32.
  }];
  let options = !listconcat(tensorCoreOptions, [Option<"wgmma", "wgmma", "bool", "true", "use sm_90's instructions">]);
}

def RepeatNorms : GraphPass<"bide-repeat-norms"> {
  let summary = "Computes the norm of a few rows again in each row of the matrix-vector products that read it";
  let description = [{ That saves a GPU a launch in decoding. }];
}

def BinRows : GraphPass<"bide-bin-rows"> {
  let summary = "Lets a scatter whose rows each add to their own row of zeros do that in a GPU's shared memory";
  let description = [{
    That is the gradient of a gather along the last dimension. The zeros are never stored, nor are float32 sums that are
    only rounded.
  }];
}

def UpdateInPlace : GraphPass<"bide-update-in-place"> {
  let summary = "Writes results into the memory that they belong in, and copies only where that is unsafe";
  let description = [{
    No step can be launched early once an argument has been overwritten. So on a GPU, a small update that comes before
    a call is kept aside, and copied to its argument at the end. No result takes over an argument that was dropped,
    since another stream may still read it.
  }];
  let options = [Option<"gpu", "gpu", "bool", "false", "keep small updates from holding up early launches">];
}

#endif
