"""Libraries written for the published quax run on this one."""

from importlib.util import find_spec
from pathlib import Path

import pytest
from dispatch.support import run_python

import quax


@pytest.mark.skipif(
    not all(map(find_spec, ["unxt", "quaxed", "quax_blocks"])),
    reason="needs unxt, quaxed and quax-blocks, installed without their own quax",
)
def test_unxt_quaxed_and_quax_blocks():
    assert run_python(Path(__file__).with_name("ecosystem_basics.py")).strip() == quax.__file__
