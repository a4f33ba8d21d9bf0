import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import needs_triton

PRODUCTS = {"activation_forward", "activation_backward", "project", "weight_gradient"}
DECODE = {"rotated_qkv", "attend", "linear", "routed_swiglu", "combined_down", "draw"}
SMALL, ODD, DECODING = (4096, 768, 1536, 8, 2), (4096, 1000, 170, 5, 3), (4, 384, 768, 8, 2)


def compiled(*words):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("compile_ahead.py"), *map(str, words)]
    return [json.loads(line) for line in subprocess.check_output(command, env=environment).splitlines()]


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
    launches = compiled(capability, dtype, *problem)
    assert {launch["kernel"] for launch in launches} >= PRODUCTS | {"combine", "choose_in_block", "lay_out"}
    for launch in launches:
        assert launch["shared"] <= launch["shared_limit"], launch
        if (dtype, problem) == ("bfloat16", SMALL) and launch["kernel"] in PRODUCTS:
            assert launch["tensor_cores"] == ("wgmma" if capability == 90 else "mma"), launch
            assert launch["pipelined"], launch
            assert launch["spilled"] <= 256, launch


@needs_triton
@pytest.mark.parametrize(("capability", "preset"), [(89, "tiny"), (90, "small")])
def test_the_decoding_kernels_compile_and_fit_the_card(capability, preset):
    launches = compiled(capability, "bfloat16", preset)
    assert {launch["kernel"] for launch in launches} == DECODE
    assert all(launch["shared"] <= launch["shared_limit"] and launch["spilled"] <= 64 for launch in launches), launches
