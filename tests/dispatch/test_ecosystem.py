"""Libraries written for the published quax run on this one."""

from importlib.util import find_spec
from pathlib import Path

import jax
import pytest
from support import finish, start_python

import quax


@pytest.mark.skipif(
    not all(map(find_spec, ["unxt", "quaxed", "quax_blocks"])),
    reason="needs unxt, quaxed and quax-blocks, installed without their own quax",
)
def test_unxt_quaxed_and_quax_blocks():
    script = Path(__file__).with_name("ecosystem_basics.py")
    process = start_python(script, check_leaks=jax.config.jax_check_tracer_leaks)
    assert finish(process).strip() == quax.__file__
