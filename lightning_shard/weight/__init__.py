"""`weight` as the whole table: tensors that stand for it, and what each torch function does with them.

A `ShardedTensor` has no memory. It is a `View` (shape, strides, offset) of a `LazyStorage`, which holds an expression
over the table, a `Node`. Torch calls `ShardedTensor.__torch_function__` (tensors.py), which replaces each tensor by its
view and calls `dispatch` (dispatch.py). That picks a handler by the function's name, or gathers (fallback.py).

`weight.square().sum()`
    1. `square` is in `names.POINTWISE`, so `maps.pointwise` wraps the `Weight` leaf in a `Map` node, and returns a view
       of that. Nothing is computed.
    2. `reductions` calls `reads.reduce_rows`, which asks the ranks for a `Reduce` through `Service.ask`.
    3. On every rank, `Service._serve` calls `Reduce.run`, which evaluates the node on that rank's shard with a `Tiling`
       and exchanges the partial sums. The result is an ordinary tensor.
    4. In the backward pass, `reads._ReadFunction` records a `Backpropagate`, which `Service.send_gradients` runs
       afterwards. It evaluates each tile again, and adds to the shard's gradient.

`weight[ids]`
    1. `indexing.by_index` checks the ids. If the rows need a gradient that a call of the module would give too, it
       makes an ordinary lookup (see lookup/).
    2. Otherwise `reads.read_rows` asks for a `Fetch`, in which each owner sends its part of the distinct rows.
    3. Their gradient goes back as a `RowGradient`.
"""
