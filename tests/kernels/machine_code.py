"""A check of sm_90 machine code for a fault in ptxas 12.8, which the interpreter cannot show."""

import re
import subprocess
import tempfile

from triton import knobs


def overwritten_operands(cubin):
    """Registers that a loop's matmul takes over from before the loop, and that the loop then overwrites."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        listing = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-sass", file.name], text=True)
    code = [(int(at, 16), text) for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?([^;]+);", listing)]
    found = set()
    for end, jump in code:
        if (target := re.fullmatch(r"BRA.* 0x([0-9a-f]+) *", jump)) and jump.startswith("BRA"):
            inherited, written = set(), set()
            for at, text in code:
                if int(target[1], 16) <= at <= end:
                    if text.startswith("EXIT"):  # the way back from a wait that lies out of line is no loop
                        inherited = set()
                        break
                    if operand := re.match(r"HGMMA\S* R\d+, R(\d+)", text):
                        inherited |= set(range(int(operand[1]), int(operand[1]) + 4)) - written
                    elif result := re.match(r"\S+ R(\d+)", text):
                        written |= set(range(int(result[1]), int(result[1]) + (4 if "M88.4" in text else 1)))
            found |= inherited & written
    return sorted(found)
