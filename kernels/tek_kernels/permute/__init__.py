"""Moving T tokens to R rows in the order of their experts, and back. Within an expert, tokens keep their order.

Three ops, with options `Layout`, make a `row_id_map` and the boolean `used` [R], which says which rows it fills:

- `MASK_MAP` takes `routing` [T, E], nonzero where a token goes to an expert. Its map is in the *mask* form, int32
  [T, 2E + 1]: a token's rows from the last expert to the first, then from column E those experts, and in the last
  column how many there are. The other entries are -1. If `counted`, it gives the int32 `counts` [E] of tokens,
  and `pad_offsets` [E], which added to an expert's rows in the map start it at a multiple of `align`.
- `INDEX_MAP` takes `routing` [T, k] of experts' numbers. One outside 0 to `MAX_INDEX` - 1 is dropped. Its map is in the
  *index* form, int32 [k, T], of rows or -1.
- `CHUNK_MAP` takes `sizes` [C] and `order` [C], and moves chunk order[j] of R rows to place j. Its map is in the index
  form, [1, R].

Two ops, with options `Move`, follow a map. Each is the other's gradient. A route to a row outside [0, R) is dropped.
Both may take `pad_offsets`, and `weights` [T, E or k], which multiply the rows.

- `PERMUTE` takes x [T, H], `row_id_map` and `used`, and gives `out` [R, H], with zeros in the rows not used. It may
  carry `probs` like `weights` to `out_probs` [R]. Given `rows` like `out`, it gives `dweights`: for each route, the dot
  product of its token and its row there. Without weights, x may also be bytes or integers.
- `UNPERMUTE` takes x [R, H] and `row_id_map`, and gives `out` [T, H], the FP32 sum of each token's rows. It may carry
  `probs` [R] to `out_probs` like `weights`. With `mark` it gives `used`.
"""

from tek_kernels.permute import plan, reference
from tek_kernels.permute.options import MAX_INDEX, Layout, Move
from tek_kernels.plan import Op

MASK_MAP = Op("mask_map", plan.plan_mask_map, reference.mask_map)
INDEX_MAP = Op("index_map", plan.plan_index_map, reference.index_map)
CHUNK_MAP = Op("chunk_map", plan.plan_chunk_map, reference.chunk_map)
PERMUTE = Op("permute", plan.plan_permute, reference.permute)
UNPERMUTE = Op("unpermute", plan.plan_unpermute, reference.unpermute)

__all__ = ["CHUNK_MAP", "INDEX_MAP", "MASK_MAP", "MAX_INDEX", "PERMUTE", "UNPERMUTE", "Layout", "Move"]
