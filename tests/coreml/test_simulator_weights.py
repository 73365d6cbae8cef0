"""Compressed and damaged packages, and the simulator's float16 conversions."""

import json
import re
import shutil

import numpy as np
import pytest

pytest.importorskip("axnt.coreml._tools", exc_type=ModuleNotFoundError)

from coreml.mil_packages import (
    mb,
    op_types,
    operations,
    read_spec,
    save_mil,
    spec_file,
    spec_of,
    types,
)

from axnt.coreml._simulator import Simulator, half
from axnt.coreml._simulator.ops import compressed
from axnt.coreml._tools import ct, quiet

optimize = ct.optimize.coreml
rng = np.random.default_rng(0)
WEIGHT = rng.normal(size=(66, 96)).astype(np.float16)
EYE = np.eye(96, dtype=np.float16)
IOS16, IOS18 = ct.target.iOS16, ct.target.iOS18


def quantised(**options):
    return optimize.linear_quantize_weights, optimize.OpLinearQuantizerConfig(**options)


def palettised(**options):
    return optimize.palettize_weights, optimize.OpPalettizerConfig(mode="uniform", **options)


PRUNED = optimize.prune_weights, optimize.OpMagnitudePrunerConfig(target_sparsity=0.7)
BLOCKS = {"granularity": "per_block", "block_size": 32}
GROUPS = {"granularity": "per_grouped_channel", "group_size": 6}
RECIPES = {
    "int4": (IOS18, [quantised(dtype="int4", **BLOCKS)], "blockwise_shift_scale"),
    "uint4": (IOS18, [quantised(dtype="uint4", mode="linear", **BLOCKS)], "blockwise_shift_scale"),
    "int8": (IOS18, [quantised(dtype="int8", mode="linear")], "blockwise_shift_scale"),
    **{f"lut{n}": (IOS18, [palettised(nbits=n, **GROUPS)], "lut_to_dense") for n in (1, 3, 6, 8)},
    "pruned": (IOS18, [PRUNED], "sparse_to_dense"),
    "pruned_int4": (IOS18, [PRUNED, quantised(dtype="int4")], "sparse_blockwise_shift_scale"),
    "pruned_lut": (IOS18, [PRUNED, palettised(nbits=4)], "lut_to_sparse"),
    "old_int8": (IOS16, [quantised(dtype="uint8", mode="linear")], "affine_dequantize"),
    "old_lut4": (IOS16, [palettised(nbits=4)], "lut_to_dense"),
    "old_lut6": (IOS16, [palettised(nbits=6)], "lut_to_dense"),
    "old_pruned": (IOS16, [PRUNED], "sparse_to_dense"),
}


def save_linear(path, target=IOS18):
    def build(x):
        return {"y": mb.linear(x=x, weight=WEIGHT)}

    return save_mil(path, build, target, x=spec_of(EYE))


@pytest.mark.parametrize("name", RECIPES)
def test_a_package_compressed_by_coremltools_has_the_weights_that_it_decompresses(tmp_path, name):
    target, recipe, op = RECIPES[name]
    path = tmp_path / "small.mlpackage"
    with quiet():
        dense = save_linear(tmp_path / "dense.mlpackage", target)
        model = ct.models.MLModel(str(dense), skip_model_load=True)
        for position, (compress, config) in enumerate(recipe):
            joint = {"joint_compression": True} if position else {}
            model = compress(model, optimize.OptimizationConfig(config), **joint)
        model.save(str(path))
        (expected,) = optimize.get_weights_metadata(optimize.decompress_weights(model)).values()
    assert f"constexpr_{op}" in op_types(path)
    assert not np.array_equal(expected.val, WEIGHT)
    np.testing.assert_array_equal(Simulator(path).predict({"x": EYE}, {})["y"].T, expected.val)


def packed(dtype, low, high, *shape):
    return rng.integers(low, high, shape).astype(types.nptype_from_builtin(dtype))


def halves(*shape):
    return rng.normal(size=shape).astype(np.float16)


def vectors_in_a_sparse_table():
    mask = packed(types.uint1, 0, 2, 4, 6)
    indices = packed(types.uint2, 0, 4, np.count_nonzero(mask))
    mask, data = mb.constexpr_lut_to_sparse(
        indices_mask=mask, indices_nonzero_data=indices, lut=halves(2, 1, 4, 3), vector_axis=0
    )
    return mb.constexpr_sparse_to_dense(nonzero_data=data, mask=mask)


# What the compressors above do not make. The smallest are stored in the program, not beside it.
BY_HAND = {
    "few": lambda: mb.constexpr_blockwise_shift_scale(
        data=packed(types.int4, -8, 8, 1, 3), scale=halves(1, 1)
    ),
    "odd": lambda: mb.constexpr_blockwise_shift_scale(
        data=packed(types.int4, -8, 8, 9, 5, 3),
        scale=halves(3, 1, 3).astype(np.float32),
        offset=packed(types.int4, -8, 8, 3, 1, 3),
    ),
    "vectors": lambda: mb.constexpr_lut_to_dense(
        indices=packed(types.uint3, 0, 8, 4, 3, 5), lut=halves(2, 1, 5, 8, 2), vector_axis=-2
    ),
    "table_of_int8": lambda: mb.constexpr_lut_to_dense(
        indices=packed(types.uint2, 0, 4, 4, 6),
        lut=mb.constexpr_blockwise_shift_scale(
            data=np.int8([-9, 0, 1, 100]).reshape(1, 1, 4, 1), scale=halves(1, 1, 1, 1)
        ),
    ),
    "sparse_vectors": vectors_in_a_sparse_table,
    "cast": lambda: mb.constexpr_cast(source_val=halves(3, 5), output_dtype="fp32"),
}


@pytest.mark.parametrize("name", BY_HAND)
def test_compressed_constants_have_the_values_that_coremltools_infers(tmp_path, name):
    expected = []

    def build(x):
        weight = BY_HAND[name]()
        if name == "table_of_int8":  # coremltools infers no value through two ops.
            table = weight.op.lut.op.materialized_val_inference()
            expected.append(weight.op.decompress(weight.op.indices.val, table, None))
        else:
            expected.append(weight.op.materialized_val_inference())
        return {"y": mb.mul(x=mb.cast(x=weight, dtype="fp32"), y=x)}

    one = np.ones(1, np.float32)
    path = save_mil(tmp_path / "m.mlpackage", build, x=spec_of(one))
    np.testing.assert_array_equal(Simulator(path).predict({"x": one}, {})["y"], expected[0])


def test_every_constexpr_op_of_coremltools_is_simulated():
    assert {name for name in dir(mb) if name.startswith("constexpr_")} == compressed.OPS.keys()


def test_rounding_only_state_keeps_the_exact_product_of_code_and_scale(tmp_path):
    def build(x):
        weight = mb.constexpr_blockwise_shift_scale(data=np.int8([7]), scale=np.float16([2047]))
        return {"y": mb.cast(x=mb.mul(x=x, y=weight), dtype="fp32")}

    inputs = {"x": np.float16([1])}
    path = save_mil(tmp_path / "m.mlpackage", build, x=spec_of(inputs["x"]))
    assert Simulator(path).predict(inputs, {})["y"] == 14328
    assert Simulator(path, "state").predict(inputs, {})["y"] == 7 * 2047


def test_float16_conversions_give_the_bits_that_numpy_does():
    every = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    every = every[~np.isnan(every)]
    exact = every.astype(np.float32)
    np.testing.assert_array_equal(half.widen(every).view(np.uint32), exact.view(np.uint32))
    np.testing.assert_array_equal(half.narrow(exact).view(np.uint16), every.view(np.uint16))

    ordered = np.sort(exact)
    ties = np.append((ordered[1:] + ordered[:-1]) / 2, np.float32([65520, -65520, 3e38, 1e-45]))
    near = [exact, ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties.clip(-1e9, 1e9))]
    values = np.concatenate([*near, np.float32([np.nan])])
    with np.errstate(over="ignore"):
        actual, expected = half.narrow(half.rounded(values)), values.astype(np.float16)
    np.testing.assert_array_equal(actual.view(np.uint16), expected.view(np.uint16))


@pytest.fixture(scope="module")
def intact(tmp_path_factory):
    return save_linear(tmp_path_factory.mktemp("weights") / "intact.mlpackage")


def weights_file(path):
    return spec_file(path).parent / "weights" / "weight.bin"


def cut(find, length):
    return lambda path: find(path).write_bytes(find(path).read_bytes()[:length])


def edit(change):
    def damage(path):
        spec = read_spec(path)
        change(spec, {op.type: op for op in reversed(list(operations(spec)))})
        spec_file(path).write_bytes(spec.SerializeToString())

    return damage


def manifest(content):
    return lambda path: (path / "Manifest.json").write_text(content)


DAMAGE = {
    "no weights": lambda path: weights_file(path).unlink(),
    "empty weights": cut(weights_file, 0),
    "half a record": cut(weights_file, 70),
    "short weights": cut(weights_file, -4),
    "zeroed weights": lambda path: weights_file(path).write_bytes(bytes(20_000)),
    "no spec": lambda path: spec_file(path).unlink(),
    "empty spec": cut(spec_file, 0),
    "short spec": cut(spec_file, 200),
    "no body": edit(lambda spec, _: spec.mlProgram.functions["main"].ClearField("opset")),
    "no value": edit(lambda _, ops: ops["const"].attributes["val"].ClearField("blobFileValue")),
    "no result": edit(lambda _, ops: ops["const"].ClearField("outputs")),
    "undefined name": edit(lambda _, ops: setattr(ops["linear"].outputs[0], "name", "other")),
    "no manifest": lambda path: (path / "Manifest.json").unlink(),
    "short manifest": cut(lambda path: path / "Manifest.json", 50),
    "empty manifest": manifest("{}"),
    "other manifest": manifest(json.dumps(["itemInfoEntries"])),
    "no package": shutil.rmtree,
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_package_is_refused_with_its_path(intact, tmp_path, name):
    path = shutil.copytree(intact, tmp_path / "copy.mlpackage")
    DAMAGE[name](path)
    with pytest.raises(ValueError, match=f"^{re.escape(str(path))} "):
        Simulator(path)
