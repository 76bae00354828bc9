"""Recognizes a kernel that Triton 3.6 compiles wrongly. The interpreter runs it correctly, so no test on a CPU would.

A warp reduces with shuffles that assume that the axis is spread over adjacent bits of the lane's index. A layout that
comes from reshaping may skip a bit, and the reduction then mixes two blocks. `tiles.Tile.run` leads to such a layout if
a load has no contiguous columns, since the lanes then go to the rows.
"""

import ast
import re

_LAYOUT = re.compile(r"^(#linear\d*) = .*lane = (.*), warp = ", re.M)
_REDUCTION = re.compile(r'"tt\.reduce".*?axis = (\d+).*?\}\) : \((tensor<.*?)\) ->', re.S)


def has_wrong_reduction(ttgir: str) -> bool:
    layouts = {name: ast.literal_eval(lanes) for name, lanes in _LAYOUT.findall(ttgir)}
    for axis, operand in _REDUCTION.findall(ttgir) if layouts else ():
        if name := re.search(r"#linear\d*", operand):
            dims = list(range(len(layouts[name[0]][0])))
            for sliced in reversed(re.findall(r"dim = (\d+)", operand)):
                del dims[int(sliced)]
            bits = "".join("1" if step[dims[int(axis)]] else "0" for step in layouts[name[0]])
            if "0" in bits.strip("0"):
                return True
    return False
