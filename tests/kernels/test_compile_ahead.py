import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import triton

from liger_models.kernels.matmul import overlapped
from tests.marks import slow_where

ROOT = Path(__file__).parents[2]
# In KiB for a block. sm_80 is an A100, whose code an RTX 3090 with less memory runs too; sm_89 an L4 or an RTX 4090.
SHARED_MEMORY = {"sm_80": 99, "sm_89": 99, "sm_90": 227, "sm_100": 227, "gfx942": 64}
# Between them, sm_80 and sm_90 use both tables of tiles. CI runs the whole of sm_90 on the Triton that is measured.
WHOLE = slow_where(lambda target: target != "sm_80", SHARED_MEMORY)


@pytest.mark.parametrize("run", [*WHOLE, "sm_100 --once", "gfx942 --once"])
def test_every_kernel_compiles_and_fits(run):
    target, *flags = run.split()
    command = [sys.executable, "-m", "tests.kernels.compile_ahead", target, *flags]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    built = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("[")]
    written = {
        (f"liger_models.kernels.{file.parent.name}.{file.stem}", name)
        for file in (ROOT / "kernels").glob("*/*.py")
        for name in re.findall(r"^@kernel\ndef (\w+)", file.read_text(), re.MULTILINE)
    }
    if target == "sm_90" and triton.__version__.startswith(overlapped.TRITON):
        written.add(("liger_models.kernels.matmul.gated_gluon", "gated_matmul"))
        written.add(("liger_models.kernels.losses.head_scores_gluon", "scored_matmul"))
    else:  # these run only around a Gluon kernel
        written = {entry for entry in written if not entry[0].endswith(".head_scores")}
    assert written and {(module, name) for module, name, _ in built} == written
    assert not [entry for entry in built if entry[2] > SHARED_MEMORY[target] * 1024]
