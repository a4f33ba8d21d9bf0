import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import needs_triton

KERNELS = {"swiglu_forward", "swiglu_backward", "project", "combine", "weight_gradient"}
SMALL, ODD, DECODING = (4096, 768, 1536, 8, 2), (4096, 1000, 170, 5, 3), (4, 384, 768, 8, 2)


@needs_triton
@pytest.mark.parametrize(
    ("capability", "dtype", "problem"),
    [
        *((capability, "bfloat16", SMALL) for capability in (80, 89, 90)),
        (89, "float16", ODD),
        (89, "float32", SMALL),
        (90, "bfloat16", DECODING),
    ],
)
def test_the_kernels_compile_and_fit_the_card(capability, dtype, problem):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("compile_ahead.py"), str(capability), dtype, *map(str, problem)]
    launches = [json.loads(line) for line in subprocess.check_output(command, env=environment).splitlines()]
    assert {launch["kernel"] for launch in launches} == KERNELS
    for launch in launches:
        assert launch["shared"] <= launch["shared_limit"], launch
        if (dtype, problem) == ("bfloat16", SMALL) and launch["kernel"] != "combine":
            assert launch["tensor_cores"] == ("wgmma" if capability == 90 else "mma"), launch
            assert launch["pipelined"], launch
            assert launch["spilled"] <= 256, launch
