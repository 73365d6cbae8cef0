"""The passes that are safe on the low-level route, through stablehlo-coreml and coremltools."""

from typing import Any

from axnt.coreml._tools import stablehlo_coreml

_HARMFUL_PASSES = {
    "add_int16_cast",  # Wraps indices above 32767.
    "canonicalize_inplace_pattern",  # Crashes on `state = x.sum()`.
    "cast_optimization",  # Drops int32 -> float32 -> int32.
    "fuse_conv_scale",  # Turns `c / conv(x)` into `conv(x) / c`.
    "fuse_elementwise_to_batchnorm",  # Crashes on float16.
    "fuse_matmul_weight_bias",  # Loses the sign of `b - x @ w`.
    "select_optimization",  # Turns a mask into an addition, which lets NaN through.
}


def pass_pipeline() -> Any:
    """stablehlo-coreml's pass pipeline, without the passes that crash or change a result.

    Example:
        ```python
        model = ct.convert(program, source="milinternal", pass_pipeline=coreml.pass_pipeline())
        ```
    """
    pipeline = stablehlo_coreml.build_pass_pipeline()
    pipeline.remove_passes({f"common::{name}" for name in _HARMFUL_PASSES})
    return pipeline
