"""What an app's developer asks of a package: images, metadata, compute units and costs."""

import functools
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
from coreml.device_patterns import counts, faults
from export.packages import both_precisions, export_pure, normal
from support import assert_close

from axnt import coreml, implicit
from axnt.coreml import _runtime
from axnt.coreml._tools import ct, quiet

x = normal(4)
double = implicit(lambda x: 2 * x)


@both_precisions
@pytest.mark.parametrize("shape", [(4, 6, 3), (1, 3, 4, 6), (4, 6), (4, 6, 1)])
def test_an_image_input(shape, precision, path):
    pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    step = implicit(lambda frame: frame / 255 + jnp.arange(frame.size).reshape(shape) % 5)
    coreml.export(step, 0 * pixels, path=path, images=["frame"], precision=precision)
    image = ct.utils.load_spec(str(path)).description.input[0].type.imageType
    assert (image.height, image.width) == (4, 6)
    assert image.colorSpace == (image.RGB if 3 in shape else image.GRAYSCALE)
    assert_close(
        coreml.load(path).predict({"frame": pixels})["output"], step(None, pixels)[1], 2e-3
    )


def test_metadata_stays_text(path):
    about = {"author": 'Zoë "Z" <z>', "license": "CC0-1.0", "description": "Two\nlines {x}"}
    coreml.export_functions({"a": (double, x), "b": (double, x[0])}, path=path, **about)
    metadata = ct.utils.load_spec(str(path)).description.metadata
    assert [metadata.author, metadata.license, metadata.shortDescription] == list(about.values())


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"images": ["y"]}, ValueError, r"`images` names 'y', but the inputs are \['x'\]"),
        ({"images": ["x"]}, ValueError, "cannot be an image"),
        ({"images": "x"}, TypeError, "is a list"),
        ({"weights": x}, ValueError, "by position"),
        ({"weights": "int3"}, ValueError, "int4"),
        ({"tolerance": -1}, ValueError, "relative error"),
        ({"compute_units": "gpu"}, ValueError, "cpu_and_gpu"),
        ({"author": 3}, TypeError, "is a string"),
    ],
)
def test_bad_options(options, error, message, path):
    with pytest.raises(error, match=message):
        coreml.export(double, x, path=path, **options)
    assert not list(path.parent.iterdir())


def test_an_option_never_takes_an_argument_of_the_step_in_silence(path):
    step = implicit(lambda x, tolerance=0.5: x * tolerance)
    with pytest.raises(TypeError, match="`tolerance` is an option of `export`, and a parameter"):
        coreml.export(step, x, path=path, tolerance=0.1)
    assert coreml.export(step, x, 0.1, path=path, tolerance=1e-6).verification
    assert coreml.export(functools.partial(step, tolerance=0.1), x, path=path).verification


@pytest.mark.parametrize(
    "version, given, expected",
    [
        ("14.7", None, []),
        ("15.1", None, [ct.ComputeUnit.CPU_AND_GPU]),
        ("26.0", "all", [ct.ComputeUnit.ALL]),
        ("26.0", ct.ComputeUnit.CPU_ONLY, [ct.ComputeUnit.CPU_ONLY]),
    ],
)
def test_what_a_mac_runs_a_package_on(version, given, expected, path, monkeypatch):
    coreml.export(double, x, path=path)
    asked = []
    monkeypatch.setattr(_runtime.platform, "mac_ver", lambda: (version, (), ""))
    monkeypatch.setattr(ct.models, "MLModel", lambda _, **how: asked.append(how["compute_units"]))
    model = coreml.load(path, compute_units=given)
    assert (model.backend, asked) == ("coreml" if expected else "simulator", expected)


def test_the_report_counts_what_the_package_holds(path):
    report, _ = export_pure(
        lambda x: jnp.tanh(x @ normal(4, 100)), x, path=path, precision="float16"
    )
    assert sum(counts(path).values()) == 4
    assert report.costs["main"] == (4, 1, 2 * 4 + 2 * 100 + 2 * 100 + 4 * 100)
    assert "4 operations, 1 in float32, writing 808 B" in str(report)


def test_outputs_named_as_operations_are(path):
    fn = lambda x: {"max_pool": [x + 1, x + 1], "_v0": x * 2, "const": x}  # noqa: E731
    _, run = export_pure(fn, x, path=path)
    assert_close(run(-x), fn(-x))


@pytest.mark.parametrize("file", ["model.mlmodel", "weights/weight.bin"])
def test_a_damaged_package_is_named(file, path):
    export_pure(lambda x: x @ normal(4, 100), x, path=path)
    damaged = path / "Data/com.apple.CoreML" / file
    damaged.write_bytes(damaged.read_bytes()[:150])
    with pytest.raises(ValueError, match=str(path)):
        coreml.load(path, backend="simulator")


def test_a_package_that_coremltools_compressed_still_loads(path):
    from coremltools.optimize import coreml as optimise

    weight = normal(4, 1000)
    export_pure(lambda x: x @ weight, x, path=path, precision="float16")
    with quiet():
        config = optimise.OptimizationConfig(optimise.OpLinearQuantizerConfig())
        model = ct.models.MLModel(str(path), skip_model_load=True)
        optimise.linear_quantize_weights(model, config).save(str(path.with_stem("small")))
    shutil.rmtree(path)
    assert_close(
        coreml.load(path.with_stem("small")).predict({"xs_0": x})["output"], x @ weight, 5e-2
    )


def test_the_check_for_device_faults_can_fail(path):
    from coremltools.converters.mil import Builder as mb

    with quiet():

        @mb.program([mb.TensorSpec((1, 2, 2))], opset_version=ct.target.iOS18)
        def program(x):
            return mb.pow(x=2.0, y=mb.scaled_dot_product_attention(query=x, key=x, value=x))

        ct.convert(program, minimum_deployment_target=ct.target.iOS18, skip_model_load=True).save(
            path
        )
    assert faults(path) == ["scaled_dot_product_attention", "pow with the base 2"]
