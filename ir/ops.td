// The ops, in the order of the stages that use them.
#ifndef BIDE_OPS_TD
#define BIDE_OPS_TD

include "ir/types.td"
include "mlir/Interfaces/InferTypeOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

class Bide_Op<string mnemonic, list<Trait> traits = []> : Op<Bide_Dialect, mnemonic, traits> {
  let hasVerifier = 1;
}

// The op's results are flat tensors that exist in memory, as opposed to recipes that fusion may inline.
def InMemory : NativeOpTrait<"InMemory"> { let cppNamespace = "::bide"; }

def FlatTensor : TensorRankOf<[AnyType], [1]>;
def Number : AnyTypeOf<[AnySignlessInteger, AnyFloat]>;
def TensorOrNumber : AnyTypeOf<[AnyRankedTensor, Number]>;
def LayoutAttr : TypeAttrOf<ViewType>;
def LayoutsAttr : TypedArrayAttrBase<LayoutAttr, "layouts">;
def InKernel : HasParent<"KernelOp">;

// The trace: buffers, views and ATen ops that write through them.

def AllocOp : Bide_Op<"alloc"> {
  let summary = "A new buffer with undefined contents";
  let results = (outs Res<BufferType, "", [MemAlloc]>:$result);
  let assemblyFormat = "attr-dict `:` qualified(type($result))";
  let hasVerifier = 0;
}

def ViewOp : Bide_Op<"view", [Pure]> {
  let summary = "A view of a buffer, laid out as its type says";
  let arguments = (ins BufferType:$buffer);
  let results = (outs ViewType:$result);
  let assemblyFormat = "$buffer attr-dict `:` type($buffer) `as` type($result)";
}

def RunOp : Bide_Op<"run", [AttrSizedOperandSegments]> {
  let summary = "One recorded ATen op";
  let description = [{
    Reads `inputs`, overwrites those of them listed in `mutated`, and fills `outputs`. `args` has the op's arguments
    under their schema names. `node` is the op's position in the recording. An `opaque` op keeps its eager kernel.
  }];
  let arguments = (ins StrAttr:$callee, Variadic<AnyTypeOf<[ViewType, Number]>>:$inputs, Variadic<ViewType>:$outputs,
                   DictionaryAttr:$args, DefaultValuedAttr<DenseI32ArrayAttr, "{}">:$mutated, I64Attr:$node,
                   UnitAttr:$opaque);
  let assemblyFormat = [{
    $callee `(` $inputs `)` `into` `(` $outputs `)` $args attr-dict `:` functional-type($inputs, $outputs)
  }];
}

// Functional form: no op changes a value.

def UndefOp : Bide_Op<"undef", [Pure, InMemory]> {
  let summary = "Memory with undefined contents";
  let results = (outs FlatTensor:$result);
  let assemblyFormat = "attr-dict `:` type($result)";
  let hasVerifier = 0;
}

def ExtractOp : Bide_Op<"extract", [Pure]> {
  let summary = "The elements of `source` that `layout` addresses";
  let arguments = (ins FlatTensor:$source, LayoutAttr:$layout);
  let results = (outs AnyRankedTensor:$result);
  let assemblyFormat = "$source `at` $layout attr-dict `:` type($source) `->` type($result)";
}

def InsertOp : Bide_Op<"insert", [Pure, AllTypesMatch<["base", "result"]>]> {
  let summary = "A copy of `base` with `value` at the elements that `layout` addresses";
  let arguments = (ins AnyRankedTensor:$value, FlatTensor:$base, LayoutAttr:$layout);
  let results = (outs FlatTensor:$result);
  let assemblyFormat = "$value `into` $base `at` $layout attr-dict `:` type($value) `into` type($base)";
}

def AtenOp : Bide_Op<"aten", [Pure]> {
  let summary = "An ATen op on values";
  let description = [{ The results are the op's outputs, then the new values of the inputs listed in `mutated`. }];
  let arguments = (ins StrAttr:$callee, Variadic<TensorOrNumber>:$inputs, DictionaryAttr:$args,
                   DefaultValuedAttr<DenseI32ArrayAttr, "{}">:$mutated, I64Attr:$node, UnitAttr:$opaque);
  let results = (outs Variadic<AnyRankedTensor>:$outputs);
  let assemblyFormat = "$callee `(` $inputs `)` $args attr-dict `:` functional-type($inputs, $outputs)";
}

def CallOp : Bide_Op<"call", [Pure, InMemory]> {
  let summary = "Runs the eager or library kernel of a recorded op";
  let description = [{
    `layouts` has a view for each of the kernel's operands, then one for each new output. Operand i is a view of input
    `sources[i]`, or of input i if there are no `sources`. The results are the new outputs, then the new contents of
    the inputs listed in `mutated`, which the kernel updates in place. A `product` is a matmul that tensor cores may do:
    its last two operands are the factors, and any before them is a bias for each column.
  }];
  let arguments = (ins StrAttr:$callee, Variadic<FlatTensor>:$inputs, LayoutsAttr:$layouts,
                   DefaultValuedAttr<DenseI32ArrayAttr, "{}">:$mutated, I64Attr:$node,
                   DefaultValuedAttr<DenseI32ArrayAttr, "{}">:$sources, UnitAttr:$product);
  let results = (outs Variadic<FlatTensor>:$outputs);
  let assemblyFormat = "$callee `(` $inputs `)` attr-dict `:` functional-type($inputs, $outputs)";
  let extraClassDeclaration = [{
    unsigned getNumNewOutputs() { return getNumResults() - getMutated().size(); }
    /// The flat tensor that each layout is a view of.
    ::llvm::SmallVector<::mlir::Value> getViewed();
  }];
}

def PackOp : Bide_Op<"pack", [Pure, InMemory]> {
  let summary = "Stores a value densely with the given strides";
  let arguments = (ins AnyRankedTensor:$value, ExprsAttr:$strides);
  let results = (outs FlatTensor:$result);
  let assemblyFormat = "$value `strides` custom<ExprList>($strides) attr-dict `:` type($value) `->` type($result)";
}

def ScatterOp : Bide_Op<"scatter", [Pure, InMemory, AllTypesMatch<["base", "result"]>]> {
  let summary = "A copy of `base` with each element of `value` stored at, or added to, `address`";
  let description = [{
    Dimensions past the rank of `value` are the elements of `indices`, which are in range. With `greatest`, accumulating
    keeps the greatest of signed integers in place of their sum.
  }];
  let arguments = (ins AnyRankedTensor:$value, FlatTensor:$base, ExprsAttr:$address,
                   Variadic<RankedTensorOf<[I64]>>:$indices, UnitAttr:$accumulate, UnitAttr:$greatest);
  let results = (outs FlatTensor:$result);
  let assemblyFormat = [{
    $value `into` $base `` custom<ExprList>($address) (`(` $indices^ `:` type($indices) `)`)? attr-dict
    `:` type($value) `into` type($base)
  }];
}

def CopyOp : Bide_Op<"copy", [InMemory, AllTypesMatch<["source", "result"]>]> {
  let summary = "The same contents in other memory: new memory, or that of the function argument `destination`";
  let arguments = (ins FlatTensor:$source, OptionalAttr<I64Attr>:$destination);
  let results = (outs FlatTensor:$result);
  let assemblyFormat = "$source attr-dict `:` type($source)";
  let hasVerifier = 0;
}

def SplatOp : Bide_Op<"splat", [Pure]> {
  let summary = "A tensor with one value everywhere";
  let arguments = (ins Number:$value);
  let results = (outs AnyRankedTensor:$result);
  let assemblyFormat = "$value attr-dict `:` type($value) `->` type($result)";
}

def ReindexOp : Bide_Op<"reindex", [Pure]> {
  let summary = "result[d0, d1, ...] = source[index]: any view, broadcast or gather";
  let description = [{ Dimensions past the rank of the result are the elements of `indices`, which are in range. }];
  let arguments = (ins AnyRankedTensor:$source, ExprsAttr:$index, Variadic<RankedTensorOf<[I64]>>:$indices);
  let results = (outs AnyRankedTensor:$result);
  let assemblyFormat = [{
    $source `` custom<ExprList>($index) (`(` $indices^ `:` type($indices) `)`)? attr-dict
    `:` type($source) `->` type($result)
  }];
  let hasFolder = 1;
}

def OverlayOp : Bide_Op<"overlay", [Pure, AllTypesMatch<["background", "result"]>]> {
  let summary = "source[index] where that lies inside `source`, and `background` elsewhere: padding and concatenation";
  let arguments = (ins AnyRankedTensor:$source, ExprsAttr:$index, AnyRankedTensor:$background);
  let results = (outs AnyRankedTensor:$result);
  let assemblyFormat = [{
    $source `` custom<ExprList>($index) `over` $background attr-dict `:` type($source) `over` type($background)
  }];
  let hasFolder = 1;
}

def ReduceOp : Bide_Op<"reduce", [Pure]> {
  let summary = "Combines the elements along `dims`, in any order";
  let description = [{ Max and min pass NaN on, and treat integers as signed. On `i1` they are any and all. }];
  let arguments = (ins ReduceKindAttr:$kind, AnyRankedTensor:$source, DenseI64ArrayAttr:$dims);
  let results = (outs AnyRankedTensor:$result);
  let assemblyFormat = "`` $kind $source `over` $dims attr-dict `:` type($source) `->` type($result)";
}

def PartialReduceOp : Bide_Op<"partial_reduce", [Pure, InMemory]> {
  let summary = "Reduces each run of `chunk` rows of a matrix to one row";
  let arguments = (ins ReduceKindAttr:$kind, TensorRankOf<[AnyType], [2]>:$source,
                   ConfinedAttr<I64Attr, [IntPositive]>:$chunk);
  let results = (outs FlatTensor:$result);
  let assemblyFormat = "`` $kind $source `chunk` $chunk attr-dict `:` type($source) `->` type($result)";
}

// These three work on whole tensors in a graph, and on single elements in a kernel.

def IndexOp : Bide_Op<"index", [Pure]> {
  let summary = "The value of an index expression";
  let arguments = (ins ExprsAttr:$index, Variadic<I64>:$indices);
  let results = (outs AnyTypeOf<[I64, RankedTensorOf<[I64]>]>:$result);
  let assemblyFormat = "custom<ExprList>($index) (`(` $indices^ `)`)? attr-dict `:` type($result)";
}

def CheckIndexOp : Bide_Op<"check_index", [Pure, AllTypesMatch<["value", "result"]>]> {
  let summary = "`value` if it is in [0, size); otherwise 0, and the error `code` is reported when the result is read";
  let arguments = (ins AnyTypeOf<[I64, RankedTensorOf<[I64]>]>:$value, ExprsAttr:$size, I64:$code, Optional<I1>:$mask);
  let results = (outs AnyTypeOf<[I64, RankedTensorOf<[I64]>]>:$result);
  let assemblyFormat = "$value `below` custom<ExprList>($size) `code` $code (`if` $mask^)? attr-dict `:` type($value)";
}

def PhiloxOp : Bide_Op<"philox", [Pure]> {
  let summary = "Random bits as cuRAND's Philox4x32-10 draws them";
  let description = [{ `index` is the subsequence, the number of 4-word draws after `offset`, and the word. }];
  let arguments = (ins I64:$seed, I64:$offset, ExprsAttr:$index, Variadic<I64>:$indices);
  let results = (outs AnyTypeOf<[I32, RankedTensorOf<[I32]>]>:$result);
  let assemblyFormat = "$seed `,` $offset custom<ExprList>($index) (`(` $indices^ `)`)? attr-dict `:` type($result)";
}

// Fused form: what each element is, but not yet which thread computes it.

def KernelOp : Bide_Op<"kernel", [InMemory, IsolatedFromAbove, NoTerminator, SingleBlock]> {
  let summary = "Runs its body at each row d0 and column d1 of `space`";
  let description = [{
    The block has an argument for each input, then a buffer for each output. In the body, dimensions past d1 are
    the `indices` of the op that uses them. An output takes over the memory of input `ties[i]`, or of the function
    argument `destinations[i]`, where these are not -1. `chunk` is the number of rows in each partial column reduction.
    A kernel with a `tile` of rows and columns is one matmul and its epilogue.
  }];
  let arguments = (ins ExprsAttr:$space, Variadic<AnyTypeOf<[FlatTensor, Number]>>:$inputs, DenseI64ArrayAttr:$ties,
                   OptionalAttr<DenseI64ArrayAttr>:$destinations, DefaultValuedAttr<I64Attr, "0">:$chunk,
                   OptionalAttr<DenseI64ArrayAttr>:$tile);
  let results = (outs Variadic<FlatTensor>:$outputs);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = [{
    custom<ExprList>($space) `(` $inputs `)` attr-dict-with-keyword `:` functional-type($inputs, $outputs) $region
  }];
  let extraClassDeclaration = [{
    ::mlir::BlockArgument getOutputBuffer(unsigned i) { return getBody()->getArgument(getNumOperands() + i); }
  }];
}

def LoadOp : Bide_Op<"load", [InKernel, AttrSizedOperandSegments]> {
  let summary = "An element of a buffer, or any value where `mask` is false";
  let arguments = (ins Arg<BufferType, "", [MemRead]>:$buffer, ExprsAttr:$address, Variadic<I64>:$indices,
                   Optional<I1>:$mask);
  let results = (outs Number:$result);
  let assemblyFormat = [{
    $buffer `` custom<ExprList>($address) (`(` $indices^ `)`)? (`if` $mask^)? attr-dict
    `:` type($buffer) `->` type($result)
  }];
}

def StoreOp : Bide_Op<"store", [InKernel]> {
  let summary = "Stores or adds an element, after all loads at this position; with `per_row`, once for each row";
  let arguments = (ins Number:$value, Arg<BufferType, "", [MemWrite]>:$buffer, ExprsAttr:$address,
                   Variadic<I64>:$indices, UnitAttr:$per_row, UnitAttr:$accumulate, UnitAttr:$greatest);
  let assemblyFormat = [{
    $value `,` $buffer `` custom<ExprList>($address) (`(` $indices^ `)`)? attr-dict `:` type($value) `,` type($buffer)
  }];
}

def ContractOp : Bide_Op<"contract", [InKernel]> {
  let summary = "This position's element of a batch of matrix products, summed in float32";
  let description = [{
    `lhs` is [batch, rows, terms] and `rhs` is [batch, terms, columns]. The kernel's rows are those of all the batch.
    A `bias` has a number for each column, from `bias_offset` on, which is added before the sum is rounded.
  }];
  let arguments = (ins Arg<BufferType, "", [MemRead]>:$lhs, LayoutAttr:$lhs_layout,
                   Arg<BufferType, "", [MemRead]>:$rhs, LayoutAttr:$rhs_layout,
                   Arg<Optional<BufferType>, "", [MemRead]>:$bias, DefaultValuedAttr<I64Attr, "0">:$bias_offset);
  let results = (outs AnyFloat:$result);
  let assemblyFormat = [{
    $lhs `at` $lhs_layout `,` $rhs `at` $rhs_layout (`plus` $bias^)? attr-dict `:` functional-type(operands, results)
  }];
}

def ProjectOp : Bide_Op<"project", [InKernel]> {
  let summary = "Stores the product of the matrices that `value` fills with those of `rhs`";
  let description = [{
    `rhs` is [batch, columns, width], and the dense result [batch, rows, width]. If `transposed`, the rows and the
    columns of `value` change places.
  }];
  let arguments = (ins AnyFloat:$value, Arg<BufferType, "", [MemWrite]>:$buffer, Arg<BufferType, "", [MemRead]>:$rhs,
                   LayoutAttr:$rhs_layout, UnitAttr:$transposed);
  let assemblyFormat = "$value `by` $rhs `at` $rhs_layout `into` $buffer attr-dict `:` type(operands)";
}

def InRangeOp : Bide_Op<"in_range", [Pure, InKernel]> {
  let summary = "Whether 0 <= index[0] < index[1]";
  let arguments = (ins ExprsAttr:$index, Variadic<I64>:$indices);
  let results = (outs I1:$result);
  let assemblyFormat = "custom<ExprList>($index) (`(` $indices^ `)`)? attr-dict";
}

def RowReduceOp : Bide_Op<"row_reduce", [Pure, InKernel, AllTypesMatch<["value", "result"]>]> {
  let summary = "`value` combined over all columns of this row";
  let arguments = (ins ReduceKindAttr:$kind, Number:$value);
  let results = (outs Number:$result);
  let assemblyFormat = "`` $kind $value attr-dict `:` type($value)";
  let hasVerifier = 0;
}

def ColumnReduceOp : Bide_Op<"column_reduce", [InKernel]> {
  let summary = "Stores `value`, combined over the rows of this chunk, at chunk * columns + d1";
  let arguments = (ins ReduceKindAttr:$kind, Number:$value, Arg<BufferType, "", [MemWrite]>:$buffer);
  let assemblyFormat = "`` $kind $value `,` $buffer attr-dict `:` type($value) `,` type($buffer)";
}

#endif
